// Sizes the buffers that a plan's items need.
#pragma once

#include <utility>

#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

/// Two cache lines, which hardware prefetches as a pair: workers then never share one.
inline constexpr int64_t kWorkspaceAlignment = 128;

inline void lay_out_workspace(const Problem& problem, int64_t partial_floats, Plan& plan) {
  int64_t rows = 0;
  int64_t group_rows = 0;  // The few-row kernel holds the scores of all its rows at once.
  int64_t block = 0;
  for (const WorkItem& item : plan.items) {
    const int64_t unit = item.kernel == Kernel::few_rows ? kGroupRows : plan.chip.panel_rows();
    const int64_t padded = item.kv_heads.size() * round_up(item.rows.size(), unit);
    rows = std::max(rows, padded);
    if (item.kernel == Kernel::few_rows) group_rows = std::max(group_rows, padded);
    block = std::max<int64_t>(block, plan.block_kv(item.kernel));
  }
  const int64_t q_pitch = row_pitch(problem.head_dim);
  const int64_t v_pitch = row_pitch(problem.v_head_dim);
  const int64_t panel = plan.chip.panel_rows();

  int64_t used = 0;
  const auto take = [&](int64_t words) { return std::exchange(used, used + round_up(4 * words, kWorkspaceAlignment)); };
  plan.scratch = {.queries = take(rows * q_pitch),
                  .accumulators = take(rows * v_pitch),
                  .row_max = take(rows),
                  .row_sum = take(rows),
                  .keys = take(block * q_pitch),
                  .values = take(block * v_pitch),
                  .scores = take(std::max(panel, group_rows) * block),
                  .weights = take(std::max(panel, group_rows) * block),
                  .bias = take(panel * row_pitch(kMaxBlockKv)),
                  .rows = take(panel * std::max(q_pitch, v_pitch)),
                  .chosen_keys = take(2 * problem.indices_per_query),
                  .bytes = used};

  plan.partials_offset = round_up(4 * std::ssize(plan.splits), kWorkspaceAlignment);
  plan.scratch_offset = plan.partials_offset + round_up(4 * partial_floats, kWorkspaceAlignment);
  // The caller's workspace may start anywhere.
  plan.workspace_bytes = kWorkspaceAlignment + plan.scratch_offset + plan.workers * plan.scratch.bytes;
}

}  // namespace fourstroke::cpu
