// Where the results of a task's rows go, whole or partial.
#pragma once

#include "cuda/kernels/softmax.h"
#include "cuda/kernels/tasks.h"

namespace fourstroke::cuda {

/// row_max and row_sum of a partial result. They are not joined into an lse: beside a maximum of finfo.min, a float has
/// no room for the logarithm of the sum.
using RowState = Several<float, 2>;

FOURSTROKE_DEVICE float* partial_row(const Params& params, int index, int row) {
  const Schedule& schedule = params.schedule;
  return params.workspace + (int64_t{index} * schedule.block_rows + row) * schedule.partial_floats;
}
FOURSTROKE_DEVICE int partial_columns(const Params& params) { return params.schedule.partial_floats - 8; }

/// Joins the sink, writes the lse if `writes`, and returns what the row of O is multiplied by.
FOURSTROKE_DEVICE float finish_row(const Params& params, const Task& task, int row, float row_max, float row_sum,
                                   bool writes) {
  const int head = head_of(params, task, row);
  const float sink = params.sinks.data != nullptr && task.owned ? read_float(params.sinks, head) : kHidden;
  const RowEnd end = end_row(row_max, row_sum, params.deferred_scale, sink);
  if (writes && params.lse.data != nullptr) {
    ptx::st_global(at(params.lse, task.sequence, head, task.q_begin + query_of(params, task, row)), end.lse);
  }
  return end.factor;
}

}  // namespace fourstroke::cuda
