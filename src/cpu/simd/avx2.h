// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "cpu/simd/target.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int kLanes = 8;
inline constexpr int kTileRows = 6;

using Vec = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

FOURSTROKE_INLINE __m128i load_half(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
FOURSTROKE_INLINE void store_half(std::byte* to, __m128i value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), value);
}

FOURSTROKE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FOURSTROKE_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

FOURSTROKE_INLINE Ints load_uint16(const std::byte* from) { return Ints(_mm256_cvtepu16_epi32(load_half(from))); }
FOURSTROKE_INLINE void store_uint16(std::byte* to, Ints value) {
  const auto whole = __m256i(value);
  store_half(to, _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}

FOURSTROKE_INLINE Vec load_float16(const std::byte* from) { return _mm256_cvtph_ps(load_half(from)); }
FOURSTROKE_INLINE void store_float16(std::byte* to, Vec value) {
  store_half(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

FOURSTROKE_ISA_END
