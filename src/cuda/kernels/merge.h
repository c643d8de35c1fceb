// The second kernel of split-KV, as in Flash-Decoding: merges the splits' partial results, always in the same order.
// A warp takes a row.
#pragma once

#include "cuda/kernels/fours.h"
#include "cuda/kernels/rows.h"

namespace fourstroke::cuda {

/// `stride` leads from one split's state to the next. The lanes take the splits in turn.
FOURSTROKE_DEVICE RowState join_states(const float* states, int64_t stride, int splits, float scale) {
  const int lane = ptx::thread_index() % 32;
  float row_max = kHidden;
  for (int split = lane; split < splits; split += 32)
    row_max = fmaxf(row_max, ptx::ld_global<float>(states + split * stride));
  row_max = warp_max(row_max);
  float row_sum = 0;
  for (int split = lane; split < splits; split += 32) {
    const auto state = ptx::ld_global<RowState>(states + split * stride);
    row_sum += state.at[1] * weight_of(state.at[0], reference_of(row_max), scale);
  }
  return {{row_max, warp_sum(row_sum)}};
}

static FOURSTROKE_KERNEL(kRowsInBlock * 32, 1) merge_splits(FOURSTROKE_GRID_CONSTANT Params params) {
  const int blocks_per_task = params.schedule.block_rows / kRowsInBlock;
  const int index = ptx::block_index() / blocks_per_task * params.schedule.kv_splits;
  const int row = ptx::block_index() % blocks_per_task * kRowsInBlock + ptx::thread_index() / 32;
  const Task task = find_task(params, index);
  if (row >= task.rows || task.splits == 1) return;

  const int lane = ptx::thread_index() % 32;
  const float* first = partial_row(params, index, row);
  const float* states = first + partial_columns(params);
  const int64_t stride = partial_row(params, index + 1, row) - first;
  const RowState whole = join_states(states, stride, task.splits, params.deferred_scale);
  const float factor = finish_row(params, task, row, whole.at[0], whole.at[1], lane == 0);
  std::byte* out = row_of(params.out, params, task, row);
  for (int column = first_four(); column < params.out.width; column += kFourStep) {
    Four o{};
    for (int split = 0; split < task.splits; ++split) {
      const float weight =
          weight_of(ptx::ld_global<float>(states + split * stride), reference_of(whole.at[0]), params.deferred_scale);
      const auto four = ptx::ld_global<Four>(first + split * stride + column);
      FOURSTROKE_UNROLL
      for (int i = 0; i < 4; ++i) o.at[i] += four.at[i] * weight;
    }
    FOURSTROKE_UNROLL
    for (float& value : o.at) value = whole.at[1] == 0 ? 0 : value * factor;
    store_four(params.out, out, column, o);
  }
}

}  // namespace fourstroke::cuda
