// AVX2 with FMA and F16C, and with or without AVX-VNNI: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "cpu/simd/target.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int kLanes = 8;
inline constexpr int kRegisterRows = 6;

using Vec = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Shorts = std::uint16_t __attribute__((vector_size(32)));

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

FOURSTROKE_INLINE Ints load_int8(const std::byte* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
FOURSTROKE_INLINE Shorts load_int8_as_shorts(const std::byte* from) {
  return Shorts(_mm256_cvtepi8_epi16(load_half(from)));
}

FOURSTROKE_INLINE Vec low_float16(Shorts halves) { return _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))); }
FOURSTROKE_INLINE Vec high_float16(Shorts halves) {
  return _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}

/// Decode has integer products. See quads.h.
#define FOURSTROKE_QUADS

/// Chunk n of the result, of 16 bytes, comes from rows[n * step] + offset.
FOURSTROKE_INLINE Ints load_chunks(const std::byte* const* rows, int step, std::int64_t offset) {
  return Ints(
      _mm256_inserti128_si256(_mm256_castsi128_si256(load_half(rows[0] + offset)), load_half(rows[step] + offset), 1));
}

/// Takes one chunk of each of four rows. Lane l of the vectors, laid end to end, then holds byte l of each.
FOURSTROKE_INLINE void zip_chunks(const std::byte* const* rows, std::int64_t offset, Ints* quads) {
  const auto even = __m256i(load_chunks(rows, 2, offset));
  const auto odd = __m256i(load_chunks(rows + 1, 2, offset));
  const auto bytes = __m256i(0x0C080400 + Ints{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101);
  quads[0] = Ints(_mm256_shuffle_epi8(_mm256_permute4x64_epi64(_mm256_unpacklo_epi32(even, odd), 0xD8), bytes));
  quads[1] = Ints(_mm256_shuffle_epi8(_mm256_permute4x64_epi64(_mm256_unpackhi_epi32(even, odd), 0xD8), bytes));
}

/// The same for two chunks, with fewer shuffles across the halves of a vector.
#define FOURSTROKE_ZIPS_BLOCKS
FOURSTROKE_INLINE void zip_block(const std::byte* const* rows, std::int64_t offset, Ints* quads) {
  const auto a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[0] + offset));
  const auto b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[1] + offset));
  const auto c = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[2] + offset));
  const auto d = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[3] + offset));
  const __m256i pairs[][2] = {{_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)},
                              {_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)}};
  for (int n = 0; n < 2; ++n) {
    const __m256i low = _mm256_unpacklo_epi16(pairs[n][0], pairs[n][1]);
    const __m256i high = _mm256_unpackhi_epi16(pairs[n][0], pairs[n][1]);
    quads[n] = Ints(_mm256_permute2x128_si256(low, high, 0x20));
    quads[n + 2] = Ints(_mm256_permute2x128_si256(low, high, 0x31));
  }
}

/// Stores the low 16 bits of each lane, as two words for each four lanes.
FOURSTROKE_INLINE void store_factors(std::byte* to, Ints factors) {
  const auto order = _mm256_set1_epi64x(0x0D0C050409080100);
  store_half(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(factors), order), 0x08)));
}

/// Without VNNI, products need a register of their own before they are added.
inline constexpr int kCodeRegisterRows = 5;

// x86_dots.h builds the integer products from these instructions.
#ifdef FOURSTROKE_ISA_DOT
FOURSTROKE_INLINE Ints vpdpwssd(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
FOURSTROKE_INLINE Ints vpdpbusd(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
#else
FOURSTROKE_INLINE Ints vpmaddwd(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
FOURSTROKE_INLINE Ints vpmaddubsw(Ints a, Ints b) { return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#endif

FOURSTROKE_ISA_END

#include "cpu/simd/x86_dots.h"
