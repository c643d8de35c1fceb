#include "plan/ascend/roofline.h"

#include <cmath>

namespace fourstroke::ascend {
namespace {

/// What one tile costs each unit of a core group.
struct TileCycles {
  double load, cube, vector, handoff;
};

/// S, P and PV if they pass through GM, and O_acc if it does: the bytes that one tile writes there.
struct Spill {
  double scores_and_products = 0, weights = 0, accumulator = 0;
};

Spill spill_of(const Workload& workload, const Design& design, double keys) {
  const double rows = design.padded_rows();
  Spill spill;
  if (design.handoff == kInGm) spill = {4 * rows * (keys + workload.padded_v_dim()), kElementBytes * rows * keys};
  if (design.o_acc == kInGm) spill.accumulator = 4 * rows * workload.padded_v_dim();
  return spill;
}

TileCycles cycles_of(const Chip& chip, const Workload& workload, const Design& design, double keys,
                     const Spill& spill) {
  constexpr double kV1Passes = 6;  // Scale, max, subtract, exp, sum, cast.
  constexpr double kV2Passes = 2;  // Rescale, add.
  const double widths = workload.padded_dim() + workload.padded_v_dim();
  const double v_dim = workload.padded_v_dim();
  const double half = design.half_rows();
  const double instructions = std::ceil(half / design.chunk_rows) * (kV1Passes + std::ceil(v_dim / kLanes) + 1);
  const double vector_inflow = (spill.scores_and_products + spill.accumulator) / kVectorCores;
  return {.load = (keys * widths * kElementBytes + spill.weights) / chip.gm_bytes_per_cycle,
          .cube = design.padded_rows() * keys * widths / kCubeMacsPerCycle,
          .vector = half * (kV1Passes * keys + kV2Passes * v_dim) / chip.vector_floats_per_cycle +
                    instructions * chip.vector_start_cycles,
          .handoff = std::max(spill.scores_and_products, vector_inflow) / chip.gm_bytes_per_cycle};
}

struct Load {
  double all_tiles, busiest_core;
};

Load load_of(const Workload& workload, const Design& design) {
  const auto tasks = static_cast<double>(design.row_blocks(workload) * design.kv_splits);
  const double longest = std::ceil(std::ceil(1.0 * workload.longest_keys / design.block_kv) / design.kv_splits);
  // A task's last row sees half a block more than its middle one, and a last tile is half empty on average.
  const double keys = workload.mean_keys + (workload.causal ? (design.block_q - 1) / 2.0 : 0);
  const double mean = std::min(longest, (keys / design.block_kv + 0.5) / design.kv_splits);
  const bool even = keys >= workload.longest_keys;
  const double rounds = tasks / design.cores_used;
  if (even) return {tasks * longest, std::ceil(rounds) * longest};
  const double imbalance = (design.balance == kZigzag ? 0.25 : 1) * (longest - mean);
  return {tasks * mean, std::clamp(rounds * mean + imbalance, longest, std::ceil(rounds) * longest)};
}

}  // namespace

const char* Roofline::regime() const {
  if (hbm_us >= estimated_us()) return "memory";
  return cube_us >= cross_core_us ? "compute" : "cross-core";
}

Roofline estimate(const Chip& chip, const Workload& workload, const Design& design, uint64_t workspace_bytes) {
  if (design.row_blocks(workload) == 0) return {};
  const double keys = std::min(design.block_kv, pad(workload.longest_keys, kLanes));
  const Spill spill = spill_of(workload, design, keys);
  const TileCycles cycles = cycles_of(chip, workload, design, keys, spill);
  const Load load = load_of(workload, design);

  // Each byte of the tensors crosses HBM once. The rest does so as far as what is in use at one time exceeds L2.
  const double token_bytes = 1.0 * kElementBytes * (workload.head_dim + workload.v_head_dim);
  const double kv_heads = 1.0 * workload.batch * workload.kv_heads;
  const double kv_bytes = workload.stored_keys * workload.kv_heads * token_bytes;
  const double once = kv_bytes + kv_heads * workload.group * workload.q_len * token_bytes;
  const double readers = static_cast<double>(design.row_blocks(workload)) / kv_heads;
  const double rereads = readers > 1 ? std::max(0.0, load.all_tiles * keys * token_bytes - kv_bytes) : 0;
  const double spilled = 2 * load.all_tiles * (spill.scores_and_products + spill.weights + spill.accumulator);
  const double heads_in_use = readers > 1 ? std::min(kv_heads, std::ceil(design.cores_used / readers)) : 0;
  const double working_set = heads_in_use * kv_bytes / kv_heads + static_cast<double>(workspace_bytes);

  Roofline roofline;
  roofline.l2_hit_rate = std::min(1.0, chip.l2_megabytes * 0x1p20 / std::max(working_set, 1.0));
  roofline.hbm_bytes = once + (1 - roofline.l2_hit_rate) * (rereads + spilled);
  roofline.core_use = load.all_tiles / chip.cores / std::max(load.busiest_core, 1.0);
  // One tile more: the pipeline fills before the first and empties after the last.
  const double us_per_cycle = (load.busiest_core + 1) / (chip.gigahertz * 1e3);
  roofline.hbm_us = std::max(roofline.hbm_bytes / (chip.hbm_gb_per_s * 1e3), cycles.load * us_per_cycle);
  roofline.cube_us = cycles.cube * us_per_cycle;
  roofline.cross_core_us = std::max(cycles.vector, cycles.handoff) * us_per_cycle;
  return roofline;
}

}  // namespace fourstroke::ascend
