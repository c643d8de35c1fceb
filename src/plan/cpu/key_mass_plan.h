// Divides the two sweeps of key_mass() into tasks. No two tasks add to the same key, and the division changes no bit.
#pragma once

#include "core/visibility.h"
#include "plan/cpu/balance.h"
#include "plan/cpu/prefill_choices.h"
#include "plan/cpu/workspace.h"

namespace fourstroke::cpu {

struct KeyMassPlan {
  Plan first_sweep;  ///< Each task is a block of rows against all keys. Its workers and scratch serve both sweeps.
  std::vector<PlannedTask> second_sweep;  ///< Each task is all rows, block by block, against a run of keys.
};

/// The block of rows that begins with `row`. With indices, it ends with its query.
inline Range block_from(const Problem& problem, int64_t row, int64_t rows) {
  return {row, std::min(row + kMaxTaskRows, problem.indices ? round_up(row + 1, problem.group) : rows)};
}

inline KeyMassPlan make_key_mass_plan(const Problem& problem, const Chip& chip) {
  // Each task of the second sweep packs Q anew, which this many keys repay.
  constexpr int64_t kTaskKeys = 1024;
  KeyMassPlan plan;
  Plan& first_sweep = plan.first_sweep;
  first_sweep.chip = chip;
  const bool bfloat16 = choose_prefill_arithmetic(problem, chip, std::nullopt) == Arithmetic::bfloat16;
  first_sweep.arithmetic = bfloat16 ? Arithmetic::bfloat16 : Arithmetic::float32;
  double flops = 0;
  for (int64_t index = 0; index < problem.batch(); ++index) {
    const Sequence& sequence = problem.sequences[index];
    const int64_t rows = sequence.q_len * problem.group;
    const Range keys = problem.indices ? Range{0, problem.indices_per_query} : sequence.valid_keys;
    // Indices name keys anywhere, so they cannot be shared out by key.
    const int64_t step = problem.indices ? keys.size() : kTaskKeys;
    flops += 2 * static_cast<double>(rows * problem.kv_heads) * static_cast<double>(keys.size() * problem.head_dim);
    for (int64_t head = 0; head < problem.kv_heads && rows > 0 && !keys.empty(); ++head) {
      PlannedTask task{index, {head, head + 1}, {0, rows}, {}, kMaxBlockKv, static_cast<int32_t>(keys.begin)};
      task.bfloat16 = bfloat16;
      for (int64_t key = keys.begin; key < keys.end; key += step) {
        task.keys = intersect({key, key + step}, keys);
        plan.second_sweep.push_back(task);
      }
      // Under a causal mask, the last rows and the first keys take longest.
      const std::size_t first = first_sweep.tasks.size();
      task.keys = keys;
      for (task.rows = {}; task.rows.end < rows;) {
        task.rows = block_from(problem, task.rows.end, rows);
        first_sweep.tasks.push_back(task);
      }
      std::reverse(first_sweep.tasks.begin() + static_cast<std::ptrdiff_t>(first), first_sweep.tasks.end());
    }
  }
  first_sweep.workers = worthwhile_workers(flops / chip.flops(), chip.workers);
  // A tile's sums for each head take the place of the accumulators, and its bias is gathered as it is for mods.
  Problem sized = problem;
  sized.v_head_dim = std::max<int64_t>(problem.v_head_dim, kMaxBlockKv);
  sized.features.add(Feature::mask_mod);
  lay_out_workspace(sized, first_sweep);
  return plan;
}

}  // namespace fourstroke::cpu
