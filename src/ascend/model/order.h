// What synchronization guarantees: whether one execution of an instruction is over before another starts.
#pragma once

#include <map>

#include "ascend/model/hazard.h"

namespace fourstroke::ascend::model {

/// A lane is one pipe of one core of a group.
inline constexpr int kLanesInGroup = kCores * kPipes;

constexpr int lane_of(int core, Pipe pipe) { return core * kPipes + static_cast<int>(pipe); }
constexpr Pipe pipe_of(int lane) { return static_cast<Pipe>(lane % kPipes); }

/// A scalar load is over when the program goes on, but a store is not. So each core's stores have an entry of their
/// own.
constexpr int stores_of(int core) { return kLanesInGroup + core; }

/// For each lane of a group, how many of its instructions are known to have finished.
using Steps = std::array<uint32_t, kLanesInGroup + kCores>;

/// A vector clock. Few kernels synchronize across groups, so what it knows of the others is kept apart, in Order.
struct Clock {
  Steps steps{};
  uint32_t abroad = 0;
};

/// One execution of an instruction. A copy by the host counts as a launch of its own.
struct Visit {
  static constexpr int kHostLane = -1;

  const char* name = "";
  Site site{};
  uint32_t launch = 0, stream = 0, group = 0;
  uint32_t step = 0;  ///< Its number in its lane, from 1.
  int lane = 0;

  [[nodiscard]] bool same_lane(const Visit& other) const {
    return stream == other.stream && group == other.group && lane == other.lane;
  }
  [[nodiscard]] Place place() const;
};

/// For each stream, its last launch that is known to be over. Stream 0 is the host's own thread.
struct StreamClock {
  std::map<uint32_t, uint32_t> launches;

  void merge(const StreamClock& other);
};

/// The order within one launch, and between it and the earlier ones.
class Order {
 public:
  explicit Order(StreamClock before) : before_(std::move(before)) {}

  /// `clock` is what has finished when `later` starts.
  [[nodiscard]] bool precedes(const Visit& earlier, bool wrote, const Visit& later, const Clock& clock) const;

  /// For two clocks of one group.
  void merge(Clock& clock, const Clock& other);
  /// A clock of group `from`, as any other group can use it.
  Clock exported(const Clock& clock, uint32_t from);
  /// The reverse, for group `to`.
  [[nodiscard]] Clock imported(Clock clock, uint32_t to) const;

 private:
  using Snapshot = std::map<uint32_t, Steps>;  ///< By group.

  uint32_t join(uint32_t first, uint32_t second);

  StreamClock before_;
  std::vector<Snapshot> snapshots_{1};
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> joins_;
};

/// The synchronization that would put `earlier` before `later`, in the words of the API.
std::string remedy(const Visit& earlier, const Visit& later);

}  // namespace fourstroke::ascend::model
