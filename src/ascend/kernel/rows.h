// Arithmetic between the rows of a matrix in UB and one number for each row.
//
// A vector instruction works in repeats of 64 floats, and addresses blocks of 8. So a row's number fills a whole block.
// A barrier costs as much as 35 repeats, so none of these functions ends with one: callers put other work beside them.
#pragma once

#include "ascend/kernel/buffers.h"

namespace fourstroke::ascend::kernel {

/// The score of a hidden key. A row's maximum starts at kLowest, so it stays finite, and a row that sees nothing gets
/// weights and a sum of 0.
constexpr float kHidden = -__builtin_huge_valf();
constexpr float kLowest = -3.40282347e38F;

/// Instructions of one pipe start in order but overlap. This goes between two vector steps that share data.
__aicore__ inline void vector_barrier() { PipeBarrier<PIPE_V>(); }

__aicore__ inline int32_t elements(uint32_t rows, uint32_t width) { return static_cast<int32_t>(rows * width); }

__aicore__ inline void copy_floats(const LocalTensor<float>& target, const LocalTensor<float>& source, int32_t count) {
  AscendC::Muls(target, source, 1.0F, count);
}

template <class T>
__aicore__ inline void clear_bytes(const LocalTensor<T>& target, uint32_t bytes) {
  AscendC::Duplicate(target.template ReinterpretCast<uint16_t>(), uint16_t{0}, elements(1, bytes / 2));
}

enum class RowOperation : uint8_t { multiply, subtract, divide };

/// One instruction takes 64 columns of every row: a repeat is a row, and a block stride of 0 spreads its number.
template <RowOperation kOperation>
__aicore__ inline void for_rows(const LocalTensor<float>& target, const LocalTensor<float>& source,
                                const LocalTensor<float>& numbers, uint32_t rows, uint32_t width) {
  const uint8_t row_blocks = width / kBlockFloats;
  const AscendC::BinaryRepeatParams strides(1, 1, 0, row_blocks, row_blocks, 1);
  for (uint32_t column = 0; column < width; column += kLanes) {
    const uint64_t lanes = least(kLanes, width - column);
    if constexpr (kOperation == RowOperation::multiply)
      AscendC::Mul(target[column], source[column], numbers, lanes, rows, strides);
    if constexpr (kOperation == RowOperation::subtract)
      AscendC::Sub(target[column], source[column], numbers, lanes, rows, strides);
    if constexpr (kOperation == RowOperation::divide)
      AscendC::Div(target[column], source[column], numbers, lanes, rows, strides);
  }
}

__aicore__ inline void scale_rows(const LocalTensor<float>& target, const LocalTensor<float>& source,
                                  const LocalTensor<float>& factors, uint32_t rows, uint32_t width) {
  for_rows<RowOperation::multiply>(target, source, factors, rows, width);
}

/// values = values * factors + terms, in one pass.
__aicore__ inline void scale_rows_and_add(const LocalTensor<float>& values, const LocalTensor<float>& factors,
                                          const LocalTensor<float>& terms, uint32_t rows, uint32_t width) {
  const uint8_t row_blocks = width / kBlockFloats;
  const AscendC::BinaryRepeatParams strides(1, 0, 1, row_blocks, 1, row_blocks);
  for (uint32_t column = 0; column < width; column += kLanes) {
    const uint64_t lanes = least(kLanes, width - column);
    AscendC::FusedMulAdd(values[column], factors, terms[column], lanes, rows, strides);
  }
}

/// The factors are one row, which a repeat stride of 0 holds still.
__aicore__ inline void scale_columns(const LocalTensor<float>& values, const LocalTensor<float>& factors, uint32_t rows,
                                     uint32_t width) {
  const uint8_t row_blocks = width / kBlockFloats;
  const AscendC::BinaryRepeatParams strides(1, 1, 1, row_blocks, row_blocks, 0);
  for (uint32_t column = 0; column < width; column += kLanes) {
    const uint64_t lanes = least(kLanes, width - column);
    AscendC::Mul(values[column], values[column], factors[column], lanes, rows, strides);
  }
}

/// Makes a block of each number.
__aicore__ inline void spread(const LocalTensor<float>& blocks, const LocalTensor<float>& numbers, uint32_t count) {
  AscendC::Brcb(blocks, numbers, count / kBlockFloats, AscendC::BrcbRepeatParams(1, kBlockFloats));
}

/// Turns each block of the source into one number. Each repeat gives a block of them.
template <bool kSums, class LaneMask>
__aicore__ inline void reduce_blocks(const LocalTensor<float>& target, const LocalTensor<float>& source,
                                     uint32_t repeats, LaneMask lanes, uint32_t source_stride = kBlockFloats,
                                     uint32_t target_stride = 1) {
  constexpr uint32_t kMostRepeats = 255;
  for (uint32_t done = 0; done < repeats; done += kMostRepeats) {
    const auto count = static_cast<int32_t>(least(kMostRepeats, repeats - done));
    const auto to = target[done * target_stride * kBlockFloats], from = source[done * source_stride * kBlockFloats];
    const auto to_stride = static_cast<int32_t>(target_stride), from_stride = static_cast<int32_t>(source_stride);
    if constexpr (kSums) {
      AscendC::BlockReduceSum(to, from, count, lanes, to_stride, 1, from_stride);
    } else {
      AscendC::BlockReduceMax(to, from, count, lanes, to_stride, 1, from_stride);
    }
  }
}

constexpr int32_t kAllLanes = kLanes;

/// Reduces each row to the first lanes of a block: one for each strip of 64 columns, and at most eight. Returns the
/// bits of those lanes in a repeat of such blocks. A reduction over a whole repeat would take up to seven times as long
/// as one over its blocks, so there are two of those, and the second has an eighth of the work.
template <bool kSums>
__aicore__ inline uint64_t fold_rows(const LocalTensor<float>& blocks, const LocalTensor<float>& values, uint32_t rows,
                                     uint32_t width, const LocalTensor<float>& scratch) {
  const uint32_t strips = width / kLanes, numbers = width / kBlockFloats;
  reduce_blocks<kSums>(scratch, values, rows * strips, kAllLanes);
  for (uint32_t column = kLanes; column < numbers; column += kLanes) {
    const AscendC::BinaryRepeatParams strides(1, 1, 1, strips, strips, strips);
    const uint64_t lanes = least(kLanes, numbers - column);
    vector_barrier();
    if constexpr (kSums) {
      AscendC::Add(scratch, scratch, scratch[column], lanes, rows, strides);
    } else {
      AscendC::Max(scratch, scratch, scratch[column], lanes, rows, strides);
    }
  }
  vector_barrier();
  reduce_blocks<kSums>(blocks, scratch, rows, static_cast<int32_t>(least(numbers, kLanes)), strips);
  return ((uint64_t{1} << least(strips, kBlockFloats)) - 1) * 0x0101010101010101;
}

/// A block for each row. The scratch takes width / 8 + 9 floats a row.
__aicore__ inline void row_maxima(const LocalTensor<float>& maxima, const LocalTensor<float>& values, uint32_t rows,
                                  uint32_t width, const LocalTensor<float>& scratch) {
  const auto blocks = scratch[rows * width / kBlockFloats], numbers = blocks[rows * kBlockFloats];
  uint64_t lanes[2] = {fold_rows<false>(blocks, values, rows, width, scratch), 0};
  vector_barrier();
  reduce_blocks<false>(numbers, blocks, rows / kBlockFloats, lanes);
  vector_barrier();
  spread(maxima, numbers, rows);
}

/// What one step of int8 is worth in each row, as a block: its largest magnitude over 127, and never 0. The scratch
/// takes a copy of the values besides what row_maxima() does.
__aicore__ inline void int8_steps(const LocalTensor<float>& steps, const LocalTensor<float>& values, uint32_t rows,
                                  uint32_t width, const LocalTensor<float>& scratch) {
  AscendC::Abs(scratch, values, elements(rows, width));
  vector_barrier();
  row_maxima(steps, scratch, rows, width, scratch[rows * width]);
  vector_barrier();
  AscendC::Muls(steps, steps, 1 / 127.0F, elements(rows, kBlockFloats));
  vector_barrier();
  AscendC::Maxs(steps, steps, 0x1p-119F, elements(rows, kBlockFloats));
}

}  // namespace fourstroke::ascend::kernel
