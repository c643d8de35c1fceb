#include "ascend/model/order.h"

#include <algorithm>

#include "core/error.h"

namespace fourstroke::ascend::model {
namespace {

void raise(Steps& steps, const Steps& other) {
  for (size_t lane = 0; lane < steps.size(); ++lane) steps[lane] = std::max(steps[lane], other[lane]);
}

}  // namespace

Place Visit::place() const {
  if (lane == kHostLane) return {name, site, "host", stream == 0 ? "its thread" : concat("stream ", stream)};
  return {name, site, core_name(group, lane / kPipes), name_of(pipe_of(lane))};
}

void StreamClock::merge(const StreamClock& other) {
  for (const auto& [stream, launch] : other.launches) launches[stream] = std::max(launches[stream], launch);
}

bool Order::precedes(const Visit& earlier, bool wrote, const Visit& later, const Clock& clock) const {
  if (earlier.launch != later.launch) {
    const auto known = before_.launches.find(earlier.stream);
    return known != before_.launches.end() && earlier.launch <= known->second;
  }
  if (earlier.same_lane(later) && earlier.step == later.step) return true;
  const int entry = wrote && pipe_of(earlier.lane) == Pipe::scalar ? stores_of(earlier.lane / kPipes) : earlier.lane;
  if (earlier.group == later.group) return earlier.step <= clock.steps.at(entry);
  const Snapshot& others = snapshots_[clock.abroad];
  const auto known = others.find(earlier.group);
  return known != others.end() && earlier.step <= known->second.at(entry);
}

void Order::merge(Clock& clock, const Clock& other) {
  raise(clock.steps, other.steps);
  if (clock.abroad != other.abroad) clock.abroad = join(clock.abroad, other.abroad);
}

Clock Order::exported(const Clock& clock, uint32_t from) {
  Snapshot snapshot = snapshots_[clock.abroad];
  raise(snapshot[from], clock.steps);
  snapshots_.push_back(std::move(snapshot));
  return {{}, static_cast<uint32_t>(snapshots_.size() - 1)};
}

Clock Order::imported(Clock clock, uint32_t to) const {
  const Snapshot& snapshot = snapshots_[clock.abroad];
  if (const auto own = snapshot.find(to); own != snapshot.end()) clock.steps = own->second;
  return clock;
}

/// Mostly one of the two already knows all that the other does, and then no snapshot is added.
uint32_t Order::join(uint32_t first, uint32_t second) {
  if (first == 0 || second == 0) return first + second;
  const auto [entry, is_new] = joins_.try_emplace({first, second});
  if (!is_new) return entry->second;
  Snapshot both = snapshots_[first];
  for (const auto& [group, steps] : snapshots_[second]) raise(both[group], steps);
  if (both == snapshots_[first]) return entry->second = first;
  if (both == snapshots_[second]) return entry->second = second;
  snapshots_.push_back(std::move(both));
  return entry->second = snapshots_.size() - 1;
}

std::string remedy(const Visit& earlier, const Visit& later) {
  if (earlier.launch != later.launch) return "aclrtSynchronizeStream between them";
  const int first_core = earlier.lane / kPipes, second_core = later.lane / kPipes;
  const char *first = name_of(pipe_of(earlier.lane)), *second = name_of(pipe_of(later.lane));
  if (earlier.group != later.group || (first_core != second_core && first_core != kCube && second_core != kCube)) {
    return "SyncAll() between them";
  }
  if (first_core != second_core) {
    return concat("CrossCoreSetFlag on PIPE_", first, " after the write or read that comes first, and ",
                  "CrossCoreWaitFlag on PIPE_", second, " before the other");
  }
  if (earlier.lane == later.lane) return concat("PipeBarrier<PIPE_", first, ">() between them");
  return concat("SetFlag and WaitFlag<HardEvent::", first, "_", second, "> between them");
}

}  // namespace fourstroke::ascend::model
