// The backward kernel. As in FlashAttention-2, P is not stored by the forward pass but recomputed from the lse, and
// delta = dO . O stands in for a sum over each row of P dP. Each block of rows meets each tile of keys in five
// products:
//
//                       a tile of keys
//                  +----+-------------+----+
//                  |    |             |    |          S  = Q K^T       P  = exp(S - lse)
//                  +----+-------------+----+          dP = dO V^T      dS = P (dP - delta)
//   block of rows  |    |    P, dS    |    |  --->    dQ += dS K       summed along the block
//                  +----+-------------+----+
//                              |
//                              v
//                 dV += P^T dO,  dK += dS^T Q         summed down the tile, in float32, over all blocks
//
// That is 2.5 times the work of the forward pass. All five run on the prefill kernel's register tiles, in float32 or
// bfloat16. S, dP and dQ have rows in the lanes, and go panel by panel. dK and dV sum over rows, so they have columns
// in the lanes, and wait until P and dS of the whole block are there: their sums are then loaded and stored once for up
// to 256 rows. Q and dO are packed both ways.
#pragma once

#include "cpu/kernels/backward/row_block.h"

FOURSTROKE_ISA_BEGIN

inline void write_key_sums(const KeySums& sums, float factor, const Problem& problem, int64_t sequence, int64_t kv_head,
                           const Output& to) {
  float row[kMaxWidth];
  for (int64_t key = sums.keys.begin; key < sums.keys.end; ++key) {
    for (int64_t d = 0; d < sums.width; d += kPanelRows) std::copy_n(sums.at(key, d), kPanelRows, row + d);
    narrow_row(row, factor, to, to.row(sequence, problem.sequences[sequence].kv_begin + key, kv_head));
  }
}

/// The task's share of one KV head of sequence number `index`.
template <BackwardProducts P>
void backward(const BackwardTask& pass, int64_t index, int64_t kv_head) {
  const Problem& problem = pass.problem;
  const Sequence& sequence = problem.sequences[index];
  const Range rows = intersect(pass.planned.rows, {0, sequence.q_len * problem.group});
  const Range keys = pass.planned.dkv ? intersect(pass.planned.keys, sequence.valid_keys) : Range{};
  const KeySums dk{pass.buffer(&BackwardScratch::dk), keys, problem.head_dim};
  const KeySums dv{pass.buffer(&BackwardScratch::dv), keys, problem.v_head_dim};
  for (const KeySums& sums : {dk, dv}) std::fill_n(sums.data, keys.size() * round_up(sums.width, kPanelRows), 0.0F);

  for (int64_t row = rows.begin; row < rows.end; row += pass.plan.block_rows) {
    const PlannedTask block{index,
                            {kv_head, kv_head + 1},
                            {row, std::min(row + pass.plan.block_rows, rows.end)},
                            pass.planned.keys,
                            pass.plan.tile_keys};
    const Task task{problem, pass.operands.inputs, pass.plan.tiles,   block,      sequence,
                    nullptr, pass.scratch,         pass.mask_summary, pass.worker};
    RowBlock<P>(pass, task).run(dk, dv);
  }
  write_key_sums(dk, static_cast<float>(P::kScalesQueries ? 1 : problem.scale), problem, index, kv_head,
                 pass.operands.dk);
  write_key_sums(dv, 1, problem, index, kv_head, pass.operands.dv);
}

FOURSTROKE_ISA_END
