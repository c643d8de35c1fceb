// Scalar arithmetic, and pairs of 16-bit floats in one register. kType is float16 or bfloat16.
#pragma once

#include "cuda/ptx/thread.h"
#include "fourstroke/tensor.h"

namespace fourstroke::cuda::ptx {

/// 2^x, within 2 ulp. Subnormal results become 0.
FOURSTROKE_DEVICE float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// 1 / x, within 1 ulp. Subnormals count as 0.
FOURSTROKE_DEVICE float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// a / b as the CPU rounds it. In this build, the operator is only within 2 ulp.
FOURSTROKE_DEVICE float div_rn(float a, float b) { return __fdiv_rn(a, b); }

FOURSTROKE_DEVICE std::uint32_t bits_of(float value) { return __float_as_uint(value); }
FOURSTROKE_DEVICE float float_of(std::uint32_t bits) { return __uint_as_float(bits); }
/// The index of the lowest bit that is set. Some bit must be.
FOURSTROKE_DEVICE int lowest_bit(std::uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

/// Rounds two floats to kType, to nearest even. `low` goes to the low half.
template <DType kType>
FOURSTROKE_DEVICE std::uint32_t cvt_x2(float low, float high) {
  std::uint32_t pair;
  if constexpr (kType == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <DType kType>
FOURSTROKE_DEVICE float cvt_f32(std::uint16_t bits) {
  float value = __uint_as_float(std::uint32_t{bits} << 16);
  if constexpr (kType == DType::float16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// a * b + c in each half, rounded once. Subnormals are kept.
template <DType kType>
FOURSTROKE_DEVICE std::uint32_t fma_x2(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t pair;
  if constexpr (kType == DType::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

/// Byte n of the result is the one that nibble n of `selector` names: 0 to 3 of `a`, or 4 to 7 of `b`. With 8
/// added, it is filled with that byte's top bit.
FOURSTROKE_DEVICE std::uint32_t prmt(std::uint32_t a, std::uint32_t b, std::uint32_t selector) {
  std::uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
  return bytes;
}

}  // namespace fourstroke::cuda::ptx
