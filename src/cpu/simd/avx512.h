// AVX-512 (F, BW, DQ, VL): 32 registers of 16 floats.
#pragma once

// GCC 12 warns of the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstddef>
#include <cstdint>

#include "cpu/simd/target.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int kLanes = 16;
inline constexpr int kTileRows = 12;

using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

FOURSTROKE_INLINE __m256i load_half(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
FOURSTROKE_INLINE void store_half(std::byte* to, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
}

FOURSTROKE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FOURSTROKE_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

FOURSTROKE_INLINE Ints load_uint16(const std::byte* from) { return Ints(_mm512_cvtepu16_epi32(load_half(from))); }
FOURSTROKE_INLINE void store_uint16(std::byte* to, Ints value) {
  store_half(to, _mm512_cvtepi32_epi16(__m512i(value)));
}

FOURSTROKE_INLINE Vec load_float16(const std::byte* from) { return _mm512_cvtph_ps(load_half(from)); }
FOURSTROKE_INLINE void store_float16(std::byte* to, Vec value) {
  store_half(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

FOURSTROKE_ISA_END
