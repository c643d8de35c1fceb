// The Ascend planner, the method's host tiling: a pure function of the problem and the chip.
#pragma once

#include "plan/ascend/buffer_names.h"
#include "plan/ascend/decisions.h"
#include "plan/ascend/roofline.h"
#include "plan/ascend/summary.h"

namespace fourstroke::ascend {

/// Split-KV is for long keys, and gives each split at least a few tiles.
inline constexpr uint32_t kSplitFromKeys = 2048;
inline constexpr uint32_t kKeysPerSplit = 512;
/// What it takes to leave the usual splits, base blocks, stages, balance or number of vector cores.
inline constexpr double kLeastGain = 0.02;
inline constexpr uint32_t kMxSlice = 256;  ///< The most keys in one turn of the MX sub-loop.
/// The least K_BASE that the planner aims for. Two such slots in L0A bound the rows of a task.
inline constexpr uint32_t kShallowestK = 64;

struct KernelPlan {
  Chip chip;
  Workload workload;
  Design pinned, design;
  Footprint footprint;
  Roofline roofline;
  TilingData tiling;

  /// What the products of the visible query-key pairs take at the cube's peak.
  [[nodiscard]] double cube_floor_us() const {
    const double pairs =
        workload.queries * static_cast<double>(workload.heads()) * workload.mean_keys * workload.block_density;
    return pairs * (workload.depth() + workload.v_head_dim) /
           (workload.macs_per_cycle() * chip.cores * chip.cycles_per_us());
  }
  [[nodiscard]] uint64_t workspace_bytes() const { return footprint.used(Memory::gm); }
};

/// Refuses overrides that cannot fit. Too few slots do fit: the checklist fails, and the model shows why.
KernelPlan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides = {});

}  // namespace fourstroke::ascend
