// Sizes the buffers that a plan's tasks need.
#pragma once

#include <bit>
#include <utility>

#include "plan/cpu/mask_cells.h"
#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

/// Two cache lines, which hardware prefetches as a pair: workers then never share one.
inline constexpr int64_t kWorkspaceAlignment = 128;

/// A caller's workspace may start anywhere. Plans ask for kWorkspaceAlignment more, and count their offsets from here.
inline std::byte* aligned_start(std::byte* workspace) {
  return workspace + -reinterpret_cast<std::uintptr_t>(workspace) % kWorkspaceAlignment;
}

/// Hands out the byte offsets of consecutive buffers.
class ScratchAllocator {
 public:
  int64_t take(int64_t words) { return std::exchange(used_, used_ + round_up(4 * words, kWorkspaceAlignment)); }
  [[nodiscard]] int64_t used() const { return used_; }

 private:
  int64_t used_ = 0;
};

inline Range room_for_mask_summary(const Problem& problem, int64_t offset) {
  const int64_t bytes = round_up(MaskCells(problem, problem.mask).bytes(), kWorkspaceAlignment);
  return Range{0, bytes}.shifted(round_up(offset, kWorkspaceAlignment));
}

inline int64_t tile_bias_floats(const Problem& problem, const Chip& chip) {
  return has_mods(problem) ? chip.panel_rows() * kMaxBlockKv : 0;
}

inline void lay_out_workspace(const Problem& problem, Plan& plan) {
  int64_t rows = 0;
  int64_t decode_rows = 0;  // The decode kernel holds the scores of all its rows at once.
  int64_t block = 0;
  for (const PlannedTask& task : plan.tasks) {
    const int64_t multiple = task.kernel == Kernel::decode ? kBundleRows : plan.chip.panel_rows();
    const int64_t padded = task.kv_heads.size() * round_up(task.rows.size(), multiple);
    rows = std::max(rows, padded);
    if (task.kernel == Kernel::decode) decode_rows = std::max(decode_rows, padded);
    block = std::max(block, round_up(task.block_kv, 32));  // AMX multiplies 32 keys at once.
  }
  int64_t subtree_floats = 0;
  for (const SplitRows& split : plan.split_rows) {
    // A subtree's root is shared, unless it is the root of all.
    const int levels = std::countr_zero(static_cast<std::uint64_t>(split.splits_per_task));
    subtree_floats = std::max(subtree_floats, (levels + (split.subtrees() == 1 ? 1 : 0)) * split.floats);
  }
  const int64_t q_stride = padded_stride(problem.head_dim);
  const int64_t v_stride = padded_stride(problem.v_head_dim);
  const int64_t panel = plan.chip.panel_rows();
  const int64_t score_floats = std::max(panel * block, decode_rows * kScoreStride);
  const bool packs_weights = plan.arithmetic == Arithmetic::bfloat16 || plan.arithmetic == Arithmetic::int8;

  ScratchAllocator allocator;
  plan.scratch = {.queries = allocator.take(rows * q_stride),
                  .accumulators = allocator.take(rows * v_stride),
                  .row_max = allocator.take(rows),
                  .row_sum = allocator.take(rows),
                  .keys = allocator.take(block * q_stride),
                  .values = allocator.take(block * v_stride),
                  .scores = allocator.take(score_floats),
                  .weights = allocator.take(score_floats),
                  .packed_weights = allocator.take(packs_weights ? panel * kMaxBlockKv / 2 : 0),
                  .bias = allocator.take(panel * padded_stride(kMaxBlockKv)),
                  .tile_bias = allocator.take(tile_bias_floats(problem, plan.chip)),
                  .staged_rows = allocator.take(panel * std::max(q_stride, v_stride)),
                  .chosen_keys = allocator.take(2 * problem.indices_per_query),
                  .last_chosen = allocator.take(problem.indices ? kWorkspaceAlignment / 4 : 0),
                  .subtrees = allocator.take(subtree_floats),
                  .bytes = allocator.used()};

  plan.partials_offset = round_up(4 * plan.split_counters, kWorkspaceAlignment);
  plan.mask_summary = room_for_mask_summary(problem, plan.partials_offset + 4 * plan.partial_floats);
  plan.scratch_offset = plan.mask_summary.end;
  plan.workspace_bytes = kWorkspaceAlignment + plan.scratch_offset + plan.workers * plan.scratch.bytes;
}

}  // namespace fourstroke::cpu
