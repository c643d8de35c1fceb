// When each instruction of one core group runs, and what each pipe waits for. Times are in cycles.
#pragma once

#include "ascend/model/shadow.h"

namespace fourstroke::ascend::model {

/// Why a pipe stands still: the id of the flag that it awaits, or kBusyPipe plus the pipe whose work it awaits.
using Cause = uint8_t;
inline constexpr Cause kBusyPipe = 16;
inline constexpr int kCauses = kBusyPipe + kPipes;

/// Work of one pipe without a pause. It belongs to the stroke that ends with the next flag that its core sets.
struct Span {
  double begin, end;
  uint32_t tile;  ///< How often the core has set that flag before.
  uint8_t lane, flag;

  static constexpr uint8_t kNoFlag = 255;
};

struct Timing {
  double cycles = 0;
  std::array<double, kLanesInGroup> busy{};
  std::array<std::array<double, kCauses>, kLanesInGroup> stalls{};
  std::vector<double> tile_ends;  ///< When the first vector core finished each V2.
  std::vector<Span> spans;        ///< Of the first kTracedTiles tiles.
};

inline constexpr uint32_t kTracedTiles = 512;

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

/// Each pipe runs its instructions in order, as soon as they are issued and their waits are over.
class Timeline {
 public:
  /// The group's copies may together run no further ahead than its bandwidth allows.
  Timeline(const GroupProgram& programs, Bandwidth bandwidth);

  /// The time at which the core's scalar unit queues its next instruction.
  double issue(int core);
  void start(int lane, double issued);
  void work(int index, const Instruction& instruction);
  void wait(int lane, const Signal& signal, const Stamp& stamp);
  Stamp set(int index, const Signal& signal);
  void drain(int core);

  Timing finish() { return std::move(timing_); }

 private:
  struct Lane {
    double free = 0;  ///< For the next instruction.
    double done = 0;  ///< When its results so far can be used.
    Stamp latest;
    size_t span = SIZE_MAX;
  };
  struct Stroke {
    uint32_t tile;
    uint8_t flag;
  };

  void stall(int index, double until, Cause cause);
  void trace(int lane, const Instruction& instruction, double begin, double end);

  const GroupProgram& programs_;
  Bandwidth bandwidth_;
  double l2_bytes_ = 0, hbm_bytes_ = 0;
  std::array<std::vector<Stroke>, kCores> strokes_;
  std::array<Lane, kLanesInGroup> lanes_;
  Timing timing_;
};

/// Whether it is the flag with which a core lets go of a tile.
bool ends_tile(const Instruction& instruction);

}  // namespace fourstroke::ascend::model
