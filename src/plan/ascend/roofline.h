// A closed-form estimate of a design's time: the slowest of its ceilings, or of the waits that its slots
// allow, plus the launch and the filling of the pipeline.
#pragma once

#include "plan/ascend/design.h"

namespace fourstroke::ascend {

struct Roofline {
  double hbm_bytes = 0;
  double l2_hit_rate = 0;   ///< Of the traffic that a larger cache would absorb.
  double kv_miss_rate = 1;  ///< Of all loads of K and V.
  double core_use = 0;      ///< The mean core's tiles over the busiest core's, among all of the chip's.
  double hbm_us = 0;
  double l2_us = 0;  ///< L2's bandwidth, or each core's path to it.
  double cube_us = 0;
  double cross_core_us = 0;  ///< The vector cores with their scalar units, or the hand-offs to and from them.
  double waits_us = 0;       ///< The longest round trip between pipes, over the tiles that share it.
  double fixed_us = 0;       ///< The launch, the first tile's way through all strokes, and the other kernels.
  double overlap_us = 0;     ///< The part of that in which memory is at work already.
  bool spills = false;       ///< Most of what L2 carries is on its way from one stroke to the next.

  [[nodiscard]] double memory_us() const { return std::max(hbm_us, l2_us); }
  [[nodiscard]] double estimated_us() const;
  [[nodiscard]] const char* regime() const;
};

/// Those that have rows, by the lengths that the workload expects.
uint64_t live_row_blocks(const Workload& workload, const Design& design);

Roofline estimate(const Chip& chip, const Workload& workload, const Design& design, uint64_t workspace_bytes);

}  // namespace fourstroke::ascend
