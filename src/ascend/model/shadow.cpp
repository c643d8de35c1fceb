#include "ascend/model/shadow.h"

#include <algorithm>

#include "core/error.h"

namespace fourstroke::ascend::model {

std::string Visit::text() const { return concat(name, " at ", name_of(site), " (", core(), ", ", pipe(), ")"); }

/// Holds one access against the history of the bytes that it covers, and keeps the first conflict.
class Shadow::Inspection {
 public:
  Inspection(const Visit& visit, const Clock& clock) : visit_(visit), clock_(clock) {}

  [[nodiscard]] const Visit& visit() const { return visit_; }
  [[nodiscard]] const std::optional<Conflict>& conflict() const { return conflict_; }

  void found(const Conflict& conflict) {
    if (!conflict_) conflict_ = conflict;
  }

  /// Nothing orders two groups within a launch.
  void must_follow(const Visit& earlier, bool wrote, uint64_t offset) {
    if (earlier.launch < visit_.launch || (earlier.same_lane(visit_) && earlier.step == visit_.step)) return;
    if (earlier.group == visit_.group && earlier.step <= clock_.at(earlier.lane)) return;
    found({HazardKind::race, offset, earlier, wrote});
  }

  /// One access that replaces all of a result has reused the slot too soon.
  void replaces_unread(const Write& write, uint64_t offset, uint64_t bytes) {
    if ((replaced_[write.serial] += bytes) == write.bytes_to_read)
      found({HazardKind::overwritten, offset, write.visit});
  }

 private:
  const Visit& visit_;
  const Clock& clock_;
  std::map<uint64_t, uint64_t> replaced_;
  std::optional<Conflict> conflict_;
};

std::optional<Conflict> Shadow::touch(const Access& access, const Visit& visit, const Clock& clock) {
  Extent extent = access.extent;
  if (extent.stride == extent.bytes) extent = {extent.bytes * extent.count};
  Inspection inspection(visit, clock);
  const Write written{visit, ++writes_, access.use == Use::write ? extent.bytes * extent.count : 0,
                      access.use == Use::patch};
  for (uint64_t run = 0; run < extent.count; ++run) {
    const uint64_t begin = access.offset + run * extent.stride;
    if (access.use == Use::read) {
      read(begin, begin + extent.bytes, inspection);
    } else {
      write(begin, begin + extent.bytes, written, inspection);
    }
  }
  return inspection.conflict();
}

std::optional<uint64_t> Shadow::first_unwritten(uint64_t begin, uint64_t end) const {
  auto span = spans_.upper_bound(begin);
  if (span != spans_.begin()) --span;
  for (; begin < end && span != spans_.end() && span->first <= begin; ++span) begin = std::max(begin, span->second.end);
  return begin < end ? std::optional(begin) : std::nullopt;
}

/// The first span from `offset` on, once none straddles it.
Shadow::Spans::iterator Shadow::split_at(uint64_t offset) {
  const auto next = spans_.lower_bound(offset);
  if (next == spans_.begin()) return next;
  Span& before = std::prev(next)->second;
  if (before.end <= offset) return next;
  const auto tail = spans_.emplace_hint(next, offset, before);
  before.end = offset;
  return tail;
}

void Shadow::read(uint64_t begin, uint64_t end, Inspection& inspection) {
  if (const auto gap = first_unwritten(begin, end)) inspection.found({HazardKind::unwritten, *gap, std::nullopt});
  const Visit& visit = inspection.visit();
  const auto last = split_at(end);
  for (auto span = split_at(begin); span != last; ++span) {
    inspection.must_follow(span->second.write.visit, true, span->first);
    std::erase_if(span->second.readers, [&](const Visit& reader) { return reader.same_lane(visit); });
    span->second.readers.push_back(visit);
  }
}

void Shadow::write(uint64_t begin, uint64_t end, const Write& write, Inspection& inspection) {
  const auto last = split_at(end);
  for (auto entry = split_at(begin); entry != last; entry = spans_.erase(entry)) {
    const auto& [offset, span] = *entry;
    if (span.readers.empty() && !write.patches) inspection.replaces_unread(span.write, offset, span.end - offset);
    for (const Visit& reader : span.readers) inspection.must_follow(reader, false, offset);
    inspection.must_follow(span.write.visit, true, offset);
  }
  spans_.emplace_hint(last, begin, Span{end, write, {}});
}

}  // namespace fourstroke::ascend::model
