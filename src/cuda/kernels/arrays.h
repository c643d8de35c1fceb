// Reads single elements of the call's tensors.
#pragma once

#include "cuda/params.h"
#include "cuda/ptx/memory.h"
#include "cuda/ptx/numbers.h"

namespace fourstroke::cuda {

/// Elements that one instruction loads or stores.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Several {
  T at[kCount];
};

template <class T>
FOURSTROKE_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FOURSTROKE_DEVICE T larger(T a, T b) {
  return a < b ? b : a;
}
FOURSTROKE_DEVICE int clamped(int64_t value, int least, int most) {
  return static_cast<int>(smaller<int64_t>(larger<int64_t>(value, least), most));
}
FOURSTROKE_DEVICE int quotient(int value, const Divisor& divisor) {
  return static_cast<int>(uint64_t{static_cast<uint32_t>(value)} * divisor.multiplier >> divisor.shift);
}

FOURSTROKE_DEVICE std::byte* at(const Array& array, int a, int b = 0, int c = 0) {
  return array.data + (a * array.strides[0] + b * array.strides[1] + c * array.strides[2]);
}

FOURSTROKE_DEVICE int64_t read_index(const Array& array, int a, int b = 0) {
  const std::byte* element = at(array, a, b);
  return array.dtype == DType::int32 ? ptx::ld_global<int>(element) : ptx::ld_global<int64_t>(element);
}

FOURSTROKE_DEVICE float widen_16_bits(std::uint16_t bits, DType dtype) {
  return dtype == DType::float16 ? ptx::cvt_f32<DType::float16>(bits) : ptx::cvt_f32<DType::bfloat16>(bits);
}

FOURSTROKE_DEVICE float load_float(const std::byte* element, DType dtype) {
  if (dtype == DType::float32) return ptx::ld_global<float>(element);
  if (dtype == DType::float64) return static_cast<float>(ptx::ld_global<double>(element));
  return widen_16_bits(ptx::ld_global<std::uint16_t>(element), dtype);
}

FOURSTROKE_DEVICE float read_float(const Array& array, int a, int b = 0, int c = 0) {
  return load_float(at(array, a, b, c), array.dtype);
}

}  // namespace fourstroke::cuda
