// How many tiles each AI core gets, by the kernel's own walk through its tasks.
#pragma once

#include <vector>

#include "plan/ascend/tasks.h"

namespace fourstroke::ascend {

struct CoreLoads {
  std::vector<uint64_t> tiles;  ///< The live ones of each AI core.
  uint32_t busiest = 0;         ///< With the rows of each tile counted.
  double sharers = 1;           ///< How many cores as busy as that one would do the work of all.
  /// With dynamic balance: what the busiest core draws from the counter, if time goes with that count of work.
  std::vector<uint64_t> tickets{};
};

/// The lengths and the block mask must lie in the host's memory.
CoreLoads count_tiles(const TilingData& tiling, const KernelArguments& arguments);

}  // namespace fourstroke::ascend
