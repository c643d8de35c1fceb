#include "plan/ascend/tile_costs.h"

#include <cmath>

namespace fourstroke::ascend {
namespace {

ProductCosts product_costs(const Chip& chip, const Workload& workload, const Design& design, double columns,
                           double depth, double times = 1) {
  const double rows = design.padded_rows();
  const double base_blocks = times * std::ceil(columns / design.n_base);
  const double products = base_blocks * std::ceil(depth / design.k_base);
  const double left = base_blocks * rows * depth, right = times * columns * depth;
  const double scales = workload.numbers == Numbers::mxfp8 ? (left + right) / kMxBlock / kMxScaleBytesPerCycle : 0;
  // The 910B loads a matrix band by band.
  const double loads =
      chip.generation == Generation::a2 ? (rows + std::min<double>(depth, design.k_base)) / kFractal : 2;
  return {
      .feed = (left / kL0aBytesPerCycle + right / chip.costs().l0b_bytes_per_cycle) * workload.operand_bytes() + scales,
      .cube = rows * right / workload.macs_per_cycle() + products * kCubeStartCycles,
      .out = times * 4 * rows * columns / (design.handoff == kOnChip ? kDirectBytesPerCycle : kGmBytesPerCycle),
      .base_blocks = base_blocks,
      .issue = (products * (loads + 2) + 2 * base_blocks) * kCallCycles};
}

/// The work of one vector core over its rows of a tile.
struct VectorWork {
  double rows, slices;

  [[nodiscard]] double pass(double columns) const { return rows * std::ceil(columns / kBlockFloats) / kBlockFloats; }
  /// Each ends in a barrier.
  [[nodiscard]] double steps(double count) const { return count * slices * kVectorStartCycles; }
  /// The maximum or the sum of each row.
  [[nodiscard]] double fold(double columns) const {
    return pass(columns) + std::ceil(columns / (kLanes * kBlockFloats)) * (rows + steps(1));
  }
};

double softmax(const Chip& chip, const Workload& workload, const Design& design, const VectorWork& work, double keys) {
  const double exp = chip.costs().exp_passes, pass = work.pass(keys);
  double cycles = 2 * pass + work.steps(1);  // The scale, and the cast.
  if (design.softmax == kSoftmaxApi) {
    cycles += kSoftmaxPasses * pass + work.steps(1);
  } else {
    cycles += 2 * work.fold(keys) + (1 + exp) * pass + (7 + exp) * work.pass(kBlockFloats) + work.steps(7);
  }
  if (workload.softcap > kQuickSoftcap) return cycles + (20 + 16 * exp) * pass + work.steps(36);
  return cycles + (workload.softcap != 0 ? (3 + 2 * exp) * pass + work.steps(5) : 0);
}

/// A given mask is widened and added. An edge takes an instruction for each row of a task, and a block mask one for
/// each run of rows that it hides; the scalar unit looks at each row of every strip that they touch.
void add_masks(TileCosts& tile, const Workload& workload, const Design& design, const VectorWork& work, double keys,
               double per_task) {
  constexpr double kRowCycles = 24;
  if (workload.mask_bytes != 0) {
    const double steps = workload.mask_bytes == 4 ? 1 : workload.mask_bytes == 2 ? 2 : 5;
    tile.v1 += steps * work.pass(keys) + work.steps(steps);
  }
  if (design.block_q > 1) {
    const double edges = per_task * workload.edges() / design.kv_splits, strips = 1 + 1.0 * design.block_q / kLanes;
    tile.v1 += edges * (work.rows + work.steps(1));
    tile.vector_scalar += edges * work.rows * (strips * kRowCycles / 2 + kCallCycles);
  }
  if (workload.block_rows == 0) return;
  tile.vector_scalar += work.rows * keys / kLanes * (kRowCycles + 6 + kDivisionCycles);
  const bool whole = !workload.blocks_by_head && workload.block_rows % design.block_q == 0 &&
                     workload.block_keys % design.block_kv == 0;
  if (!whole) tile.v1 += (1 - workload.block_density) * work.pass(keys) + work.steps(1);
}

/// V0, which widens int8 codes for the cube: a cast to float16, and for bfloat16 one or two more.
double widening(const Chip& chip, const Workload& workload, const Design& design, double keys, uint32_t width,
                bool scaled) {
  const double rows = keys / design.vector_cores;
  const VectorWork work{rows, std::ceil(rows / widened_rows(design.block_kv, width))};
  double cycles = work.pass(width) / 2 + work.steps(1);
  if (scaled || (workload.bfloat16 && !chip.has_direct_paths())) {
    cycles += (scaled ? 3 : 2) * (work.pass(width) + work.steps(1));
  } else if (workload.bfloat16) {
    cycles += work.pass(width) / 2 + work.steps(1);
  }
  return std::max(cycles,
                  (cycles + work.slices * kLatencyCycles + 2 * rows * width / kGmBytesPerCycle) / design.outbox_slots);
}

void add_quantization(TileCosts& tile, const Chip& chip, const Workload& workload, const Design& design,
                      const VectorWork& work, double keys) {
  const double v_dim = workload.padded_v_dim(), pass = work.pass(keys);
  if (workload.numbers == Numbers::mxfp8) {
    tile.v1 += 4 * pass + 6 * work.pass(keys / kMxBlock) + work.steps(10);
  } else if (workload.numbers != Numbers::plain) {
    tile.v1 += (2 + chip.costs().exp_passes) * pass + work.fold(keys) + work.steps(9);
    tile.v2 += workload.planes() * (work.pass(v_dim) + work.steps(1));
  }
  if (workload.numbers == Numbers::int8) {
    tile.v1 += 4.5 * pass + work.steps(7);
    tile.v2 += 3 * work.pass(v_dim) + work.steps(4);
  }
  if (workload.numbers != Numbers::antiquant) return;
  tile.v0 = widening(chip, workload, design, keys, workload.padded_dim(), workload.key_columns);
  if (!workload.latent) tile.v0 += widening(chip, workload, design, keys, workload.padded_v_dim(), false);
}

/// What crosses between the cores and GM, and the delays that this brings.
void add_traffic(TileCosts& tile, const Workload& workload, const Design& design, const VectorWork& work, double keys,
                 double per_task) {
  const double rows = design.padded_rows(), v_dim = workload.padded_v_dim(), widths = workload.stored_columns();
  const double loaded = (keys * widths + per_task * design.m_eff() * workload.depth()) * workload.operand_bytes();
  const double weights = rows * keys * workload.operand_bytes() * workload.planes();
  const double slice_share = 1 / (design.vector_cores * work.slices);
  tile.load = loaded / kGmBytesPerCycle;
  tile.scores_in = tile.products_in = kLatencyCycles;
  tile.weights_across = kLatencyCycles + weights * slice_share / kDirectBytesPerCycle;
  double inflow = 0;
  if (design.handoff == kInGm) {
    tile.load += weights / kGmBytesPerCycle;
    tile.scores_in += 2 * kLatencyCycles + tile.c1.out * slice_share;
    tile.products_in += 2 * kLatencyCycles + tile.c2.out * slice_share;
    tile.weights_across += 2 * kLatencyCycles + weights / kGmBytesPerCycle;
    inflow = 4 * rows * (keys + workload.planes() * v_dim);
    tile.spilled_bytes = inflow + weights;
  }
  if (design.o_acc == kInGm) {
    const double accumulator = 4 * rows * v_dim * (workload.planes() - per_task);
    inflow += accumulator;
    tile.spilled_bytes += accumulator;
  }
  const double widened = workload.numbers == Numbers::antiquant ? keys * widths : 0;
  const double mask = design.m_eff() * keys * workload.mask_bytes;
  tile.vector_copies = std::max(inflow + widened + mask, 2 * widened) / design.vector_cores / kGmBytesPerCycle;
  tile.l2_bytes = loaded + 2 * tile.spilled_bytes + 3 * widened + mask +
                  per_task * design.m_eff() * workload.v_head_dim * workload.out_bytes();

  // Slices pass through two slots, so a short one leaves the vector core waiting for the copy of the next.
  const auto through_slots = [&](double cycles, double bytes, double slots = 2) {
    return std::max(cycles,
                    (cycles + bytes / design.vector_cores / kGmBytesPerCycle + work.slices * kLatencyCycles) / slots);
  };
  if (design.handoff == kInGm) tile.v1 = through_slots(tile.v1, 4 * rows * keys);
  // The short tiles at an edge have too little work in a slice to hide a store to GM.
  if (design.handoff == kInGm && design.outbox_slots == 1) tile.v1 += per_task * work.slices * kLatencyCycles;
  // Only the last step of V1 needs the outbox, so with a single one the others hide the copy before.
  const double sending = weights / design.vector_cores / kDirectBytesPerCycle +
                         (design.handoff == kInGm ? work.slices * kLatencyCycles : 0);
  if (design.outbox_slots == 1) tile.v1 = std::max(tile.v1, sending + work.pass(keys) + work.steps(1));
  if (design.handoff == kInGm || design.o_acc == kInGm) {
    tile.v2 = through_slots(tile.v2, 4 * rows * v_dim * (design.handoff == kInGm && design.o_acc == kInGm ? 2 : 1),
                            design.o_acc == kInGm ? design.outbox_slots : 2);
  }
}

}  // namespace

TileCosts tile_costs(const Chip& chip, const Workload& workload, const Design& design, double keys, double tiles) {
  const double per_task = 1 / std::max(tiles, 1.0), v_dim = workload.padded_v_dim();
  const VectorWork work{1.0 * design.core_rows(), std::ceil(1.0 * design.core_rows() / design.slice_rows)};
  TileCosts tile{.c1 = product_costs(chip, workload, design, keys, workload.padded_dim()),
                 .c2 = product_costs(chip, workload, design, v_dim, keys, workload.planes())};

  tile.v1 = softmax(chip, workload, design, work, keys);
  const bool fused = chip.costs().fused_passes == 1 && design.o_acc == kInUb;
  const double update = fused ? work.pass(v_dim) : 2 * work.pass(v_dim) + work.steps(2);
  const double finish = 2 * work.pass(v_dim) + 10 * work.pass(kBlockFloats) + work.steps(7);
  // Finishing a slice begins with its outbox, so with a single one it waits until the slice before has been stored.
  const double storing = kLatencyCycles + design.slice_rows * v_dim * workload.out_bytes() / kGmBytesPerCycle;
  tile.v2 = update + per_task * (finish + (design.outbox_slots == 1 ? (work.slices - 1) * storing : 0));

  // Both scalar units walk the tasks and the tiles. Most of a slice's calls are for its strips of 64 columns.
  constexpr double kTileCycles = 100, kCallsOfASlice = 20;
  const double walking = kTileCycles + per_task * kTaskCycles;
  const double runs = workload.paged() ? keys / workload.kv_tokens * (workload.latent ? 1 : 2) : 0;
  const double strips =
      (keys + 2 * v_dim) / kLanes + (design.handoff == kOnChip ? keys * workload.operand_bytes() / kBlockBytes : 0);
  tile.cube_scalar =
      walking + tile.c1.issue + tile.c2.issue + runs * (kCallCycles + kScalarLoadCycles + kDivisionCycles + 10);
  tile.vector_scalar = walking + work.slices * (kCallsOfASlice + strips) * kCallCycles;

  const double without_masks = tile.vector_scalar;
  add_masks(tile, workload, design, work, keys, per_task);
  // Where a wait stalls the whole core, the scalar unit cannot work the masks out ahead of time.
  if (!chip.has_direct_paths()) tile.v1 += (tile.vector_scalar - without_masks) / 2;
  add_quantization(tile, chip, workload, design, work, keys);
  add_traffic(tile, workload, design, work, keys, per_task);
  return tile;
}

}  // namespace fourstroke::ascend
