// The end of a row: it is divided by row_sum and written. Under split-KV, each split leaves a partial result, and those
// are merged first, as in Flash-Decoding.
#pragma once

#include "core/softmax_state.h"
#include "cpu/kernel_table.h"
#include "cpu/kernels/formats/quantize.h"

FOURSTROKE_ISA_BEGIN

inline void write_row(const float* values, float factor, const Output& out, Slot slot, int64_t head) {
  if (!out.encoding.format) return narrow_row(values, factor, out, out.row(slot, head));
  float products[kMaxWidth];
  for (int64_t d = 0; d < out.width; ++d) products[d] = values[d] * factor + 0.0F;
  quantize_row(products, out, slot, head, ScaleRule::ceil);
}

/// A row's state once it has met its head's sink too, if there are sinks.
FOURSTROKE_INLINE SoftmaxState with_sink(const Task& task, int64_t head, SoftmaxState state) {
  const Table& sinks = task.tables().sinks;
  return sinks ? join(state, SoftmaxState::from_logit(static_cast<float>(sinks.number(head)))) : state;
}

/// Adds the sink to row_sum and writes the lse. Returns the factor that turns the accumulator into the result, so that
/// a row needs only one division.
inline float close_row(const Task& task, Row row, SoftmaxState state) {
  const SoftmaxState whole = with_sink(task, row.head, state);
  const Slot slot = task.slot(row);
  if (const MutableTable& lse = task.operands.lse) write(lse.at(slot.batch, row.head, slot.token), whole.lse());
  return state.empty() ? 0 : state.rescale_to(whole) / whole.sum;
}

inline void write_result(const Task& task, Row row, const float* accumulator, SoftmaxState state) {
  write_row(accumulator, close_row(task, row, state), task.operands.out, task.slot(row), row.head);
}

/// row_max and row_sum take the last two floats of the padding after a partial result.
inline float* state_of_partial(const Task& task, float* partial) {
  return partial + padded_stride(task.problem.v_head_dim) - 2;
}

inline SoftmaxState read_state(const Task& task, const float* partial) {
  const float* end = partial + padded_stride(task.problem.v_head_dim);
  return {end[-2], end[-1]};
}

inline void finish_row(const Task& task, int64_t kv_head, int64_t row, const float* accumulator, SoftmaxState state) {
  if (task.planned.split_rows < 0) return write_result(task, task.row(kv_head, row), accumulator, state);
  float* partial = task.partial(kv_head, row);
  std::copy_n(accumulator, task.problem.v_head_dim, partial);
  write(state_of_partial(task, partial), state);
}

/// Joins `later`, the partial results of the task's rows over later keys, to the task's own. The values of a result
/// without keys are never read, so such a result changes no bit.
inline void join_partials(const Task& task, const float* later) {
  const int64_t width = task.problem.v_head_dim;
  for (int64_t kv_head = task.planned.kv_heads.begin; kv_head < task.planned.kv_heads.end; ++kv_head) {
    for (int64_t row = task.planned.rows.begin; row < task.planned.rows.end; ++row) {
      float* left = task.partial(kv_head, row);
      const float* right = later + (left - task.partials);
      const SoftmaxState a = read_state(task, left);
      const SoftmaxState b = read_state(task, right);
      if (b.empty()) continue;
      if (a.empty()) {
        std::copy_n(right, padded_stride(width), left);
        continue;
      }
      SoftmaxState whole{std::max(a.max, b.max), 0};
      const float left_weight = a.rescale_to(whole);
      const float right_weight = b.rescale_to(whole);
      whole.sum = left_weight * a.sum + right_weight * b.sum;
      for (int64_t d = 0; d < width; ++d) left[d] = left_weight * left[d] + right_weight * right[d];
      write(state_of_partial(task, left), whole);
    }
  }
}

/// Writes the rows of the result, once the task's partial results cover all their keys.
inline void write_partials(const Task& task) {
  for (int64_t kv_head = task.planned.kv_heads.begin; kv_head < task.planned.kv_heads.end; ++kv_head) {
    for (int64_t row = task.planned.rows.begin; row < task.planned.rows.end; ++row) {
      const float* partial = task.partial(kv_head, row);
      write_result(task, task.row(kv_head, row), partial, read_state(task, partial));
    }
  }
}

/// One row of the results that a caller passes to merge(). Each is a partial result with its lse for row_max, and a
/// row_sum of 1. The values of a result without keys are never read.
inline SoftmaxState merge_row(const Merge& merge, Slot slot, int64_t head, float* merged) {
  const auto state_of = [&](const Table& lse) {
    return SoftmaxState::from_logit(read<float>(lse.at(slot.batch, head, slot.token)));
  };
  SoftmaxState whole;
  for (const Table& lse : merge.lses) whole.max = std::max(whole.max, state_of(lse).max);
  std::fill_n(merged, merge.out.width, 0.0F);
  float values[kMaxWidth];
  for (std::size_t n = 0; n < merge.outs.size(); ++n) {
    const SoftmaxState state = state_of(merge.lses[n]);
    if (state.empty()) continue;
    const float weight = state.rescale_to(whole);
    widen_row(merge.outs[n], merge.outs[n].row(slot.batch, slot.token, head), values);
    whole.sum += weight * state.sum;
    for (int64_t d = 0; d < merge.out.width; ++d) merged[d] += weight * values[d];
  }
  return whole;
}

inline void merge_tokens(const Merge& merge, Range tokens) {
  float merged[kMaxWidth];
  for (int64_t index = tokens.begin; index < tokens.end; ++index) {
    const Slot slot{index / merge.out.tokens, index % merge.out.tokens};
    for (int64_t head = 0; head < merge.out.heads; ++head) {
      const SoftmaxState state = merge_row(merge, slot, head, merged);
      write_row(merged, state.empty() ? 0 : 1 / state.sum, merge.out, slot, head);
      if (merge.lse) write(merge.lse.at(slot.batch, head, slot.token), state.lse());
    }
  }
}

FOURSTROKE_ISA_END
