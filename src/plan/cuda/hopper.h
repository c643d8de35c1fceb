// The Hopper kernel's entry in the kernel table.
#pragma once

#include <numeric>

#include "core/error.h"
#include "plan/cuda/hopper_tiles.h"
#include "plan/cuda/plan.h"

namespace fourstroke::cuda {

inline constexpr Features kHopperFeatures{Feature::packed, Feature::kv_starts, Feature::block_table, Feature::causal,
                                          Feature::window, Feature::chunk,     Feature::softcap,     Feature::sinks};

inline std::string hopper_limits(const Problem& problem, const Chip& chip) {
  if (chip.architecture != 90) return concat("the kernel needs sm_90, and ", chip.name, " is sm_", chip.architecture);
  for (const int64_t width : {problem.head_dim, problem.v_head_dim}) {
    if (width % 8 != 0 || width > 256) return concat("a head width is ", width, "; expected a multiple of 8 up to 256");
  }
  // A tile's coordinates are 32 bits wide, and reach a little past the tensor.
  if (const int64_t tokens = std::max(problem.q_tokens, problem.kv_capacity); tokens > 1 << 30) {
    return concat("there are ", tokens, " tokens; expected at most 2^30");
  }
  return {};
}

/// The narrowest that hold the problem, which is within hopper_limits().
inline hopper::Tiles hopper_tiles(const Problem& problem) {
  // Each step costs the same on top of its keys, assumed to be as much as 16 more. Where lengths vary from task to
  // task, longer tiles lose more at the edges than they gain.
  const auto cost = [&](const hopper::Tiles& tiles) {
    return ceil_div(problem.kv_capacity, tiles.keys) * (tiles.keys + 16);
  };
  const bool all_alike = !problem.causal && !problem.windowed() && problem.chunk == 0 && problem.layout != Layout::thd;
  hopper::Tiles best{};
  for (const hopper::Tiles& tiles : hopper::kTiles) {
    if (problem.head_dim > tiles.width || problem.v_head_dim > tiles.v_width) continue;
    if (best.width == 0 || (all_alike && tiles.width == best.width && cost(tiles) < cost(best))) best = tiles;
  }
  return best;
}

inline Tiling hopper_tiling(const Problem& problem) {
  const hopper::Tiles tiles = hopper_tiles(problem);
  // The TMA's box of Q is whole tokens of a task's heads, so those must divide a consumer's rows. With pages, each row
  // is copied by itself.
  const int64_t heads = problem.block_table ? problem.group : std::gcd(problem.group, hopper::kConsumerRows);
  return {.width = tiles.width,
          .v_width = tiles.v_width,
          .block_rows = tiles.rows(),
          .block_keys = tiles.keys,
          .heads_per_task = static_cast<int>(heads),
          .threads = tiles.threads(),
          .shared_bytes = tiles.shared_bytes(),
          .stages = hopper::kStages,
          .peak_share = tiles.width == 64 ? 0.5 : 0.65,
          .workspace_bytes = 4};
}

}  // namespace fourstroke::cuda
