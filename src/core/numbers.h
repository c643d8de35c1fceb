// Number formats, one element at a time. Every backend's vector code must agree with these definitions.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "fourstroke/tensor.h"

namespace fourstroke {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Callers' arrays need not be aligned.
template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

inline float bfloat16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// Rounds to nearest, ties to even.
inline std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline float float16_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  std::uint32_t wide = (magnitude << 13) + ((127U - 15U) << 23);
  if (magnitude >= 0x7C00) wide |= 0x7F800000;
  if (magnitude < 0x0400) wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | wide);
}

/// Rounds to nearest, ties to even.
inline std::uint16_t float_to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  std::uint32_t narrow = (magnitude - ((127U - 15U) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  if (magnitude >= 0x47800000) narrow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  // Floats from 0.5 up lie 2^-24 apart, as subnormal halves do, so the addition does the rounding.
  if (magnitude < 0x38800000) narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x07FF;
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000) | narrow);
}

constexpr bool is_float(DType dtype) { return dtype <= DType::float64; }
constexpr bool is_index(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

constexpr std::int64_t size_of(DType dtype) {
  constexpr std::int64_t kBytes[] = {4, 2, 2, 8, 1, 4, 8, 1, 1, 1, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64",       "bool",          "int32",
                                    "int64",   "int8",    "uint8",    "float8_e4m3fn", "float8_e8m0fnu"};
  return kNames[static_cast<int>(dtype)];
}

inline double read_float(const void* address, DType dtype) {
  switch (dtype) {
    case DType::float16:
      return float16_to_float(read<std::uint16_t>(address));
    case DType::bfloat16:
      return bfloat16_to_float(read<std::uint16_t>(address));
    case DType::float64:
      return read<double>(address);
    default:
      return read<float>(address);
  }
}

inline void write_float(void* address, DType dtype, double value) {
  switch (dtype) {
    case DType::float16:
      return write(address, float_to_float16(static_cast<float>(value)));
    case DType::bfloat16:
      return write(address, float_to_bfloat16(static_cast<float>(value)));
    case DType::float64:
      return write(address, value);
    default:
      return write(address, static_cast<float>(value));
  }
}

inline std::int64_t read_index(const void* address, DType dtype) {
  return dtype == DType::int32 ? read<std::int32_t>(address) : read<std::int64_t>(address);
}

}  // namespace fourstroke
