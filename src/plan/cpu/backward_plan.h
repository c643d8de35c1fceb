// Divides a backward pass into tasks that never add to the same gradient, so that no sum depends on timing.
#pragma once

#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

/// Walks its sequences, KV heads, blocks of rows and tiles of keys in order. Every gradient is summed in that order
/// however the work is divided, so the division changes no bit.
struct PlannedBackwardTask {
  Range sequences, kv_heads;
  Range rows, keys;  ///< Clipped to those of each sequence.
  bool dq = true;    ///< Whether it computes dQ, and with it the mask's gradient.
  bool dkv = true;   ///< Whether it computes dK and dV.
  float nanoseconds = 0;
};

/// Byte offsets of what a worker needs beyond the buffers of the forward pass.
struct BackwardScratch {
  int64_t d_out = 0, dq = 0;                 ///< A block's dO and dQ, in panels like its Q.
  int64_t q_columns = 0, d_out_columns = 0;  ///< Its Q and dO again, with columns in the lanes.
  int64_t row_state = 0;                     ///< Three floats for each row, which give its P and dS.
  int64_t panel_gradients = 0;               ///< One panel's dP, which dS then overwrites.
  int64_t slopes = 0, kept = 0;              ///< The soft cap's derivative and dropout's factor, for one panel.
  int64_t unmodified = 0;                    ///< One panel's S as a ScoreMod received it.
  int64_t weights = 0, d_scores = 0;         ///< P and dS of a whole block for one tile, [key][row].
  int64_t dk = 0, dv = 0;                    ///< float32 sums for all the task's keys.
  int64_t key_columns = 0;                   ///< For bfloat16 instructions, a tile of K again, transposed.
};

struct BackwardPlan {
  Plan tiles;  ///< The chip, the arithmetic, the workers and the buffers shared with the forward pass. It has no tasks.
  int64_t block_rows = 0;
  int32_t tile_keys = 0;
  BackwardScratch scratch;
  std::vector<PlannedBackwardTask> tasks;  ///< Longest first.

  /// As in the forward pass, a short sequence stays with float32 whatever the plan's Arithmetic is.
  [[nodiscard]] bool takes_bfloat16(const Problem& problem, const Sequence& sequence) const;
};

BackwardPlan make_backward_plan(const Problem& problem, const TableForm& d_mask, const Chip& chip);

}  // namespace fourstroke::cpu
