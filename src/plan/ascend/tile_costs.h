// The cycles that one tile takes on each pipe, counted from the instructions that the kernel issues for it.
#pragma once

#include "plan/ascend/design.h"

namespace fourstroke::ascend {

struct ProductCosts {
  double feed = 0, cube = 0, out = 0;  ///< L1 to L0, the product, and out of L0C.
  double base_blocks = 1;
  double issue = 0;  ///< On the scalar unit.

  /// From the first load to the last result. The base blocks overlap.
  [[nodiscard]] double way() const {
    const double slowest = std::max({feed, cube, out});
    return slowest + (feed + cube + out - slowest) / base_blocks;
  }
};

inline constexpr double kTaskCycles = kTaskOperations + kTaskDivisions * kDivisionCycles;

/// Work that is done once a task is spread over its tiles.
struct TileCosts {
  double load = 0;  ///< Into L1.
  ProductCosts c1, c2;
  double v0 = 0, v1 = 0, v2 = 0;
  double cube_scalar = 0, vector_scalar = 0;                  ///< What the scalar units take to issue all that.
  double vector_copies = 0;                                   ///< A vector core's busier direction.
  double scores_in = 0, weights_across = 0, products_in = 0;  ///< Delays between the strokes.
  double l2_bytes = 0;                                        ///< All copies to and from GM.
  double spilled_bytes = 0;                                   ///< Written to the workspace.
};

/// `keys` is the mean of a tile, and `tiles` that of a task.
TileCosts tile_costs(const Chip& chip, const Workload& workload, const Design& design, double keys, double tiles);

}  // namespace fourstroke::ascend
