// Everything that hides a key or adds to its score, as one row of floats. Only edge tiles come here.
#pragma once

#include <cmath>
#include <span>

#include "core/visibility.h"
#include "cpu/kernels/rows.h"
#include "cpu/task.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int64_t kBiasPitch = row_pitch(kMaxBlockKv);

inline float mask_element(const std::byte* element, DType dtype) {
  if (dtype == DType::boolean) return *element == std::byte{0} ? -kInfinity : 0;
  // A finite float64 is just a number, even one beyond the range of float32.
  constexpr double kLargest = std::numeric_limits<float>::max();
  const double value = read_float(element, dtype);
  return static_cast<float>(std::isfinite(value) ? std::clamp(value, -kLargest, kLargest) : value);
}

inline void read_mask(const Table& mask, const std::byte* row, std::span<const int32_t> keys, float* __restrict bias) {
  const int64_t count = std::ssize(keys);
  const int64_t stride = mask.strides[3];
  const std::byte* first = row + keys.front() * stride;
  const bool dense = stride == size_of(mask.dtype) && keys.back() - keys.front() == count - 1;
  if (dense && mask.dtype == DType::boolean) {
    for (int64_t n = 0; n < count; ++n) bias[n] = first[n] == std::byte{0} ? -kInfinity : 0;
  } else if (dense && mask.dtype != DType::float64) {
    widen(first, mask.dtype, stride, count, bias);
  } else {
    for (int64_t n = 0; n < count; ++n) bias[n] = mask_element(row + keys[n] * stride, mask.dtype);
  }
}

inline void add_alibi(float slope, int64_t position, std::span<const int32_t> keys, float* bias) {
  for (std::size_t n = 0; n < keys.size(); ++n) {
    bias[n] -= slope * static_cast<float>(std::abs(static_cast<double>(position) - keys[n]));
  }
}

inline void hide_blocks(const Task& task, Row row, std::span<const int32_t> keys, float* bias) {
  const BlockSize size = task.problem.block_size;
  for (std::size_t n = 0; n < keys.size();) {
    const int64_t block = keys[n] / size.keys;
    const bool hidden =
        *task.problem.block_mask.at(task.item.sequence, row.head, row.query / size.rows, block) == std::byte{0};
    const std::size_t end = std::lower_bound(keys.begin(), keys.end(), (block + 1) * size.keys) - keys.begin();
    if (hidden) std::fill(bias + n, bias + end, -kInfinity);
    n = end;
  }
}

FOURSTROKE_INLINE Ints within(Ints keys, Range range) {
  if (range.empty()) return Ints{};
  return (keys >= static_cast<int32_t>(range.begin)) & (keys < static_cast<int32_t>(range.end));
}

/// Writes whole vectors, and reads as far past `keys`.
inline void fill_bias(const Task& task, Row row, std::span<const int32_t> keys, float* bias) {
  const Problem& problem = task.problem;
  const bool additive = problem.mask || problem.alibi_slopes;
  if (problem.mask) {
    read_mask(problem.mask, problem.mask.at(task.item.sequence, row.head, row.query), keys, bias);
  } else if (additive) {
    std::fill_n(bias, keys.size(), 0.0F);
  }
  if (problem.alibi_slopes) {
    const auto slope = static_cast<float>(problem.alibi_slopes.number(task.item.sequence, row.head));
    add_alibi(slope, row.query + task.sequence.q_offset, keys, bias);
  }
  const VisibleKeys visible = seen_by(problem, task.sequence, row.query);
  for (std::size_t n = 0; n < keys.size(); n += kLanes) {
    const auto numbers = load<Ints>(keys.data() + n);
    const Ints seen = within(numbers, visible.near) | within(numbers, visible.kept);
    store(bias + n, seen != 0 ? (additive ? load(bias + n) : Vec{}) : splat(-kInfinity));
  }
  if (problem.block_mask) hide_blocks(task, row, keys, bias);
}

FOURSTROKE_ISA_END
