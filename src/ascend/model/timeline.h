// When each instruction of one core group runs, and what each pipe waits for. Times are in cycles.
#pragma once

#include "ascend/model/order.h"

namespace fourstroke::ascend::model {

/// Why a pipe stands still: the id of the flag that it awaits, or kBusyPipe plus the pipe whose work it awaits.
using Cause = uint8_t;
inline constexpr Cause kBusyPipe = 16;
inline constexpr int kCauses = kBusyPipe + kPipes;

/// Work of one pipe without a pause.
struct Span {
  double begin, end;
  int lane;
  uint32_t stretch;  ///< How many cross-core flags its core's program had set before.
  const char* call;  ///< The first one.
  Site site;
};

struct FlagSet {
  uint16_t id;
  double time = -1;  ///< Negative until it has run.
};

struct Timing {
  double cycles = 0;
  std::array<double, kLanesInGroup> busy{};
  std::array<std::array<double, kCauses>, kLanesInGroup> stalls{};
  std::array<std::vector<FlagSet>, kCores> flags;  ///< In the order of each core's program.
  std::vector<Span> spans;                         ///< The first kMostSpans.
};

inline constexpr size_t kMostSpans = 100'000;

/// What a set tells the wait that takes it.
struct Stamp {
  double time = 0;
  Pipe pipe = Pipe::scalar;
  double stall_begin = 0, stall_end = 0;  ///< The setter's latest stall.
  Cause stall_cause = kBusyPipe;
};

/// A core group's shares of what all groups draw on, in bytes a cycle.
struct Bandwidth {
  double l2 = 1, hbm = 1;
};

/// An instruction as its pipe gets it.
struct Issue {
  double time;
  uint32_t stretch;
};

/// Each pipe runs its instructions in order, as soon as they are issued and their waits are over.
class Timeline {
 public:
  /// The group's copies may together run no further ahead than its bandwidth allows. With `by_lines`, a span holds the
  /// calls of one source line only.
  Timeline(Bandwidth bandwidth, bool by_lines) : bandwidth_(bandwidth), by_lines_(by_lines) {}

  Issue issue(int core, const Instruction& instruction);
  /// The scalar unit stands still until then, because of that pipe.
  void hold(int core, double until, Pipe pipe);
  void start(int lane, const Issue& issued);
  void work(int index, const Instruction& instruction, const Issue& issued);
  void wait(int lane, const Signal& signal, const Stamp& stamp);
  Stamp set(int index, const Signal& signal, const Issue& issued);
  /// A barrier on one pipe, and on all of a core's.
  void drain_lane(int index);
  void drain(int core);

  [[nodiscard]] double now(int lane) const { return lanes_.at(lane).free; }
  [[nodiscard]] double done(int lane) const { return std::max(now(lane), lanes_.at(lane).done); }
  Timing finish() { return std::move(timing_); }

 private:
  struct Lane {
    double free = 0;  ///< For the next instruction.
    double done = 0;  ///< When its results so far can be used.
    Stamp latest;
    size_t span = SIZE_MAX;
  };

  void stall(int index, double until, Cause cause);
  void trace(const Span& next);

  Bandwidth bandwidth_;
  bool by_lines_;
  double l2_bytes_ = 0, hbm_bytes_ = 0;
  std::array<Lane, kLanesInGroup> lanes_;
  Timing timing_;
};

}  // namespace fourstroke::ascend::model
