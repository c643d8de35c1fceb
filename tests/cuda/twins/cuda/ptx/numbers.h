// The twin of src/cuda/ptx/numbers.h, after the PTX ISA's sections on ex2, cvt, fma and prmt.
#pragma once

#include <cmath>

#include "core/numbers.h"
#include "cuda/ptx/thread.h"

namespace fourstroke::cuda::ptx {

inline float ex2_approx(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float rcp_approx(float x) { return 1 / x; }
inline float div_rn(float a, float b) { return a / b; }

inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline int lowest_bit(std::uint32_t bits) { return std::countr_zero(bits); }

template <DType kType>
std::uint32_t cvt_x2(float low, float high) {
  constexpr auto kNarrow = kType == DType::float16 ? float_to_float16 : float_to_bfloat16;
  return kNarrow(low) | std::uint32_t{kNarrow(high)} << 16;
}

template <DType kType>
float cvt_f32(std::uint16_t bits) {
  return kType == DType::float16 ? float16_to_float(bits) : bfloat16_to_float(bits);
}

/// Rounds by way of float32, which differs from the instruction only where that is inexact. Kernels use exact cases.
template <DType kType>
std::uint32_t fma_x2(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [=](std::uint32_t pair) -> double {
      return cvt_f32<kType>(static_cast<std::uint16_t>(pair >> shift));
    };
    return static_cast<float>(of(a) * of(b) + of(c));
  };
  return cvt_x2<kType>(half(0), half(16));
}

inline std::uint32_t prmt(std::uint32_t a, std::uint32_t b, std::uint32_t selector) {
  const std::uint64_t bytes = std::uint64_t{b} << 32 | a;
  std::uint32_t result = 0;
  for (int n = 0; n < 4; ++n) {
    const std::uint32_t nibble = selector >> 4 * n;
    const std::uint32_t byte = bytes >> (nibble & 7) * 8 & 0xFF;
    result |= ((nibble & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * n;
  }
  return result;
}

}  // namespace fourstroke::cuda::ptx
