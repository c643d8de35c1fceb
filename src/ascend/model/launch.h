// One launch of a kernel on the model: what is asked for, and what its core groups share while it runs.
#pragma once

#include "ascend/model/flags.h"
#include "ascend/model/storage.h"

namespace fourstroke::ascend::model {

/// For a run without values, which plays one group, and of that only as much as it takes to know its pace.
struct Sample {
  static constexpr size_t kLeastTiles = 24, kMostInstructions = 1'000'000;

  uint32_t group = 0;
  uint64_t instructions = UINT64_MAX;  ///< For each core.
  uint64_t checked_instructions = 0;   ///< For the group. After so many, accesses are no longer judged.
  uint16_t tile_flag = 0;              ///< The first vector core sets it once for each tile.
  std::vector<uint64_t> tickets{};     ///< What its atomic additions return, since the other groups add nothing.
};

struct Launch {
  Cores cores{};
  CompilerOptions compiled{};
  uint32_t stream = 1;
  std::vector<Label> labels{};
  /// How many groups as busy as the busiest would draw on L2 and HBM as all of them do. By default all are as busy.
  double sharers = 0;
  bool spans_by_lines = false;
  std::optional<Sample> sample{};
  bool lenient = false;  ///< As Storage::lenient, for the cores' memories.
};

/// Of a launch's slowest group.
struct LaunchTiming {
  uint32_t group = 0;
  Timing timing;
  double cycles = 0;  ///< Of the whole launch, in which groups take turns if there are more than the chip has.
  bool cut = false;   ///< A sample ended before the kernel did.
};

struct Statistics {
  uint64_t instructions = 0;
  uint64_t cut_programs = 0;   ///< By the end of a sample.
  uint64_t full_barriers = 0;  ///< PipeBarrier<PIPE_ALL>
};

/// Sees each instruction before it is played, and drops it by returning false.
using Interceptor = std::function<bool(const Instruction&)>;

class Device;

struct RunningLaunch {
  Device& device;
  const Launch& asked;
  uint32_t number;
  Bandwidth bandwidth;
  Order order;
  Flags flags;
  bool halted = false;  ///< A core has done what would stop a chip.
};

}  // namespace fourstroke::ascend::model
