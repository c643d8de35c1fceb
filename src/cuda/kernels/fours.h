// Moves four neighbouring elements of a row between global memory, in any float type, and registers. It serves the
// kernels in which a warp takes a whole row.
#pragma once

#include "cuda/kernels/arrays.h"

namespace fourstroke::cuda {

using Four = Several<float, 4>;

/// A lane's first column, and the step to its next.
FOURSTROKE_DEVICE int first_four() { return ptx::thread_index() % 32 * 4; }
inline constexpr int kFourStep = 128;

FOURSTROKE_DEVICE uint32_t narrow_pair(float low, float high, DType dtype) {
  return dtype == DType::float16 ? ptx::cvt_x2<DType::float16>(low, high) : ptx::cvt_x2<DType::bfloat16>(low, high);
}

FOURSTROKE_DEVICE void store_float(std::byte* to, DType dtype, float value) {
  if (dtype == DType::float32) return ptx::st_global(to, value);
  ptx::st_global(to, static_cast<std::uint16_t>(narrow_pair(value, 0, dtype)));
}

/// Gives zeros beyond the width.
FOURSTROKE_DEVICE Four load_four(const PlainRows& rows, const std::byte* row, int column) {
  const std::byte* first = row + column * rows.strides[3];
  if (rows.vectorized && rows.dtype == DType::float32) return ptx::ld_global<Four>(first);
  Four four{};
  if (rows.vectorized) {
    const auto bits = ptx::ld_global<Several<std::uint16_t, 4>>(first);
    FOURSTROKE_UNROLL
    for (int n = 0; n < 4; ++n) four.at[n] = widen_16_bits(bits.at[n], rows.dtype);
    return four;
  }
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4; ++n) {
    if (column + n < rows.width) four.at[n] = load_float(first + n * rows.strides[3], rows.dtype);
  }
  return four;
}

/// Writes nothing beyond the width.
FOURSTROKE_DEVICE void store_four(const PlainRows& rows, std::byte* row, int column, const Four& four) {
  std::byte* first = row + column * rows.strides[3];
  if (rows.vectorized && rows.dtype == DType::float32) return ptx::st_global(first, four);
  if (rows.vectorized) {
    return ptx::st_global(first, Several<uint32_t, 2>{{narrow_pair(four.at[0], four.at[1], rows.dtype),
                                                       narrow_pair(four.at[2], four.at[3], rows.dtype)}});
  }
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4; ++n) {
    if (column + n < rows.width) store_float(first + n * rows.strides[3], rows.dtype, four.at[n]);
  }
}

}  // namespace fourstroke::cuda
