// The checklists that the method adds for each variant.
#include "plan/ascend/checklist.h"

namespace fourstroke::ascend {
namespace {

using enum Basis;

std::vector<Check> latent_checks(const KernelPlan& plan) {
  const TilingData& tiling = plan.tiling;
  const BufferLayout& layout = tiling.layout;
  const uint32_t held = tiling.schedule.c2_lag + 1;
  return {
      {"M1", "one latent for all heads", construction, true,
       concat(tiling.group, " query heads on each of ", tiling.kv_heads,
              " latents; C2 takes the tile that C1 has loaded")},
      {"M2", "absorption", accuracy, tiling.padded_v_dim <= tiling.padded_dim,
       concat("the up-projections are folded into Q and the output outside the kernel; V is the first ",
              tiling.v_head_dim, " of K's ", tiling.head_dim, " columns")},
      {"M3", "int32 segment", most_tiles(plan) > 1 ? accuracy : construction, true,
       "left out: O_acc in float32 keeps the result within its tolerance"},
      {"M4", "a branch of the one skeleton", computed,
       layout.right.slot_bytes >= uint64_t{tiling.k_base} * tiling.n_base * plan.workload.operand_bytes(),
       concat("split D: C1 sums ", ceil_div(tiling.padded_dim, tiling.k_base), " base blocks, and C2 yields ",
              ceil_div(tiling.padded_v_dim, tiling.n_base))},
      {"M5", "deeper L1 rotation", computed, layout.keys_values.slots >= held,
       concat(layout.keys_values.slots, " slots for the ", held, " latent tiles between C1 and C2")},
      {"M6", "softmax state is broadcast", construction, true,
       concat("each row's factor fills a block, which V2 spreads over ", tiling.padded_v_dim, " columns")},
  };
}

std::vector<Check> quantization_checks(const KernelPlan& plan) {
  const TilingData& tiling = plan.tiling;
  const Workload& workload = plan.workload;
  const bool quantizes = tiling.output >= OutputType::mxfp8;
  const uint32_t strip = kBlockBytes / workload.operand_bytes();
  const uint64_t staged_keys = tiling.scales.all_tiles * tiling.block_kv;
  return {
      scale_axes(plan, "Q1"),
      {"Q2", "data and scales have their own offsets", computed,
       tiling.numbers == Numbers::plain || static_cast<double>(staged_keys) >= workload.stored_keys,
       concat("data by the strides of its tensor; scales by (KV head, sequence, tile), with room for ", staged_keys,
              " keys")},
      {"Q3", "alignment of the output chain", quantizes ? valid_calls : computed,
       !quantizes || tiling.padded_v_dim % kBlockBytes == 0,
       quantizes ? concat("rows of ", tiling.padded_v_dim, " codes start on blocks, eight at a time")
                 : "the output is not quantized"},
      {"Q4", "no cast overflows", construction, true,
       "an MX scale is rounded up, so no code exceeds 448; int8 takes a row's largest magnitude to 127"},
      {"Q5", "loads count in the units of their type", valid_calls,
       tiling.k_base % workload.depth_step() == 0 && tiling.n_base % strip == 0,
       concat("kStep counts ", strip, " elements; K_BASE is ", tiling.k_base)},
  };
}

std::vector<Check> sparse_checks(const KernelPlan& plan) {
  const TilingData& tiling = plan.tiling;
  const uint32_t slots = tiling.layout.rescale.slots;
  return {
      {"S1", "no live tile is dropped", accuracy, true, "a tile stays if any row of its task sees any of its keys"},
      {"S2", "rescaling after a skip", computed, slots >= tiling.schedule.tiles_in_flight,
       concat("a hidden tile skips all four strokes and takes none of the ", slots, " rescale slots")},
      {"S3", "a task without a live tile still writes", construction, true,
       "it has one tile of no keys, for which V2 writes zeros and no core awaits a flag"},
      {"S4", "the index follows the keys", construction, true,
       "there is no list of tiles: each core works them out from positions and from the block mask"},
      {"S5", "scales are skipped with their data", construction, true,
       "tiles start at multiples of Bk whatever is skipped, and data and scales alike are addressed by key"},
  };
}

}  // namespace

Check scale_axes(const KernelPlan& plan, const char* id) {
  const TilingData& tiling = plan.tiling;
  const ScaleLayout& scales = tiling.scales;
  constexpr const char* kTitle = "scales run along the reduction axis";
  if (tiling.numbers == Numbers::plain) return {id, kTitle, construction, true, "the inputs have no scales"};
  if (tiling.numbers == Numbers::mxfp8) {
    const bool along_keys = scales.values.slot_bytes >= tiling.block_kv / kMxBlock * tiling.padded_v_dim;
    return {id, kTitle, computed, along_keys && tiling.padded_dim % kMxPair == 0,
            concat("Q and K have ", tiling.padded_dim / kMxBlock, " scales along D; P and V have ",
                   tiling.block_kv / kMxBlock, " a tile along the keys")};
  }
  return {id, kTitle, computed, tiling.numbers == Numbers::antiquant || scales.key_columns.slots == 0,
          "no int8 scale varies within a sum: K's go onto S or into V0, V's onto P before it is rounded, or onto the "
          "output"};
}

Check sub_loop(const KernelPlan& plan) {
  const TilingData& tiling = plan.tiling;
  constexpr const char* kTitle = "quantized sub-loop";
  if (tiling.numbers != Numbers::mxfp8) return {"O16", kTitle, construction, true, "only MXFP8 needs one"};
  return {"O16", kTitle, computed, tiling.block_kv <= kMxSlice && tiling.layout.keys_values.slots >= 2,
          concat("the keys pass in slices of ", tiling.block_kv, " (at most ", kMxSlice, "), and ",
                 tiling.layout.keys_values.slots, " L1 slots load the next with its scales meanwhile")};
}

std::vector<Check> variant_checks(const KernelPlan& plan) {
  std::vector<Check> checks;
  const auto add = [&](const std::vector<Check>& more) { checks.insert(checks.end(), more.begin(), more.end()); };
  if (plan.workload.latent) add(latent_checks(plan));
  if (plan.tiling.numbers != Numbers::plain || plan.tiling.output >= OutputType::mxfp8) add(quantization_checks(plan));
  if (plan.workload.sparse()) add(sparse_checks(plan));
  return checks;
}

}  // namespace fourstroke::ascend
