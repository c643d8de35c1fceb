// What both passes do to a panel's scores and weights besides the softmax: bias and dropout.
#pragma once

#include "cpu/kernels/bias.h"
#include "cpu/kernels/panel_products.h"
#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN

/// Spare lanes repeat the last row.
inline Row lane_row(const Task& task, Range rows, int64_t lane) {
  return task.row(task.item.kv_heads.begin, std::min(rows.begin + lane, rows.end - 1));
}

inline void apply_panel_bias(const Task& task, Range rows, std::span<const int32_t> keys, float* scores) {
  float* bias = task.buffer(&ScratchLayout::bias);
  for (int64_t lane = 0; lane < kPanelRows; ++lane)
    fill_bias(task, lane_row(task, rows, lane), keys, bias + lane * kBiasPitch);
  for (int64_t first = 0; first < std::ssize(keys); first += kLanes) {
    for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
      Vec columns[kLanes];
      load_transposed(bias + lane * kBiasPitch + first, kBiasPitch, columns);
      FOURSTROKE_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        float* score = scores + (first + n) * kPanelRows + lane;
        if (first + n < std::ssize(keys)) store(score, add_bias(load(score), columns[n]));
      }
    }
  }
}

inline void apply_panel_dropout(const Task& task, Range rows, std::span<const int32_t> keys,
                                float* __restrict weights) {
  const Dropout& dropout = task.problem.dropout;
  std::uint32_t first[kPanelRows];
  std::uint32_t second[kPanelRows];
  for (int64_t lane = 0; lane < kPanelRows; ++lane) {
    const Row row = lane_row(task, rows, lane);
    const DropoutStream stream = dropout.stream(task.item.sequence, row.head, row.query);
    first[lane] = stream.first;
    second[lane] = stream.second;
  }
  const std::uint32_t threshold = dropout.threshold();
  const auto gain = static_cast<float>(dropout.gain());
  for (const int32_t key : keys) {
    FOURSTROKE_PRAGMA(GCC unroll 1)  // Unrolled first, it would not be vectorized.
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      weights[lane] *= DropoutStream{first[lane], second[lane]}.draw(key) >= threshold ? gain : 0;
    }
    weights += kPanelRows;
  }
}

FOURSTROKE_ISA_END
