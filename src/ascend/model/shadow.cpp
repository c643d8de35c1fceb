#include "ascend/model/shadow.h"

#include <algorithm>

namespace fourstroke::ascend::model {

/// Holds one access against the history of the bytes that it covers, and keeps the first conflict. A race goes before
/// the other kinds, which are often only its symptoms.
class Shadow::Inspection {
 public:
  Inspection(const Visit& visit, const Clock& clock, const Order& order)
      : visit_(visit), clock_(clock), order_(order) {}

  [[nodiscard]] const Visit& visit() const { return visit_; }
  [[nodiscard]] const std::optional<Conflict>& conflict() const { return conflict_; }

  void found(const Conflict& conflict) {
    if (!conflict_ || (conflict.kind == HazardKind::race && conflict_->kind != HazardKind::race)) conflict_ = conflict;
  }

  void must_follow(const Visit& earlier, bool wrote, uint64_t offset) {
    if (!order_.precedes(earlier, wrote, visit_, clock_)) found({HazardKind::race, offset, earlier, wrote});
  }

  /// One access that replaces all of a result has reused the slot too soon. A program may well run a kernel twice.
  void replaces_unread(const Write& write, uint64_t offset, uint64_t bytes) {
    if (write.visit.launch == visit_.launch && (replaced_[write.serial] += bytes) == write.bytes_to_read)
      found({HazardKind::overwritten, offset, write.visit});
  }

 private:
  const Visit& visit_;
  const Clock& clock_;
  const Order& order_;
  std::map<uint64_t, uint64_t> replaced_;
  std::optional<Conflict> conflict_;
};

std::optional<Conflict> Shadow::touch(const Access& access, const Visit& visit, const Clock& clock,
                                      const Order& order) {
  Extent extent = access.extent;
  if (extent.stride == extent.bytes) extent = {extent.bytes * extent.count};
  if (extent.stride == 0) extent.count = 1;
  Inspection inspection(visit, clock, order);
  const Write written{visit, ++writes_, access.use == Use::write ? extent.bytes * extent.count : 0,
                      access.use == Use::patch};
  has_adders_ |= access.use == Use::atomic;
  for (uint64_t run = 0; run < extent.count; ++run) {
    const uint64_t begin = access.offset + run * extent.stride;
    if (access.use == Use::read || access.use == Use::atomic) {
      read(begin, begin + extent.bytes, access.use == Use::atomic, inspection);
    } else {
      write(begin, begin + extent.bytes, written, inspection);
    }
  }
  return inspection.conflict();
}

std::vector<Visit> Shadow::dependences(const Access& access) const {
  std::vector<Visit> visits;
  auto entry = spans_.upper_bound(access.offset);
  if (entry != spans_.begin() && std::prev(entry)->second.end > access.offset) --entry;
  for (; entry != spans_.end() && entry->first < access.offset + access.extent.bytes; ++entry) {
    const Span& span = entry->second;
    if (span.write) visits.push_back(span.write->visit);
    for (const Reader& reader : span.readers) {
      if (access.use != Use::read || reader.adds) visits.push_back(reader.visit);
    }
  }
  return visits;
}

std::optional<uint64_t> Shadow::first_unwritten(uint64_t begin, uint64_t end) const {
  auto span = spans_.upper_bound(begin);
  if (span != spans_.begin()) --span;
  for (; begin < end && span != spans_.end() && span->first <= begin; ++span) {
    if (span->second.write) begin = std::max(begin, span->second.end);
  }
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

/// Bytes that nothing has written get a span too, so that a write that comes too late is seen to race with this read.
void Shadow::read(uint64_t begin, uint64_t end, bool adds, Inspection& inspection) {
  const Visit& visit = inspection.visit();
  const auto last = split_at(end);
  for (auto entry = split_at(begin); begin < end; ++entry) {
    if (entry == last || entry->first > begin)
      entry = spans_.emplace_hint(entry, begin, Span{entry == last ? end : entry->first, {}, {}});
    Span& span = entry->second;
    if (span.write) {
      inspection.must_follow(span.write->visit, true, begin);
    } else {
      inspection.found({HazardKind::unwritten, begin, std::nullopt});
    }
    for (size_t index = 0; has_adders_ && index < span.readers.size(); ++index) {
      if (const Reader& other = span.readers[index]; other.adds != adds)
        inspection.must_follow(other.visit, other.adds, begin);
    }
    std::erase_if(span.readers,
                  [&](const Reader& other) { return other.visit.same_lane(visit) && other.adds == adds; });
    span.readers.push_back({visit, adds});
    begin = span.end;
  }
}

void Shadow::write(uint64_t begin, uint64_t end, const Write& write, Inspection& inspection) {
  const auto last = split_at(end);
  for (auto entry = split_at(begin); entry != last; entry = spans_.erase(entry)) {
    const auto& [offset, span] = *entry;
    for (const Reader& reader : span.readers) inspection.must_follow(reader.visit, reader.adds, offset);
    if (!span.write) continue;
    inspection.must_follow(span.write->visit, true, offset);
    if (span.readers.empty() && !write.patches) inspection.replaces_unread(*span.write, offset, span.end - offset);
  }
  spans_.emplace_hint(last, begin, Span{end, write, {}});
}

}  // namespace fourstroke::ascend::model
