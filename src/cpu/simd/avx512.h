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
inline constexpr int kRegisterRows = 12;
/// An FMA can broadcast an operand from memory. See fma_broadcast().
#define FOURSTROKE_EMBEDDED_BROADCASTS

using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Shorts = std::uint16_t __attribute__((vector_size(64)));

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

FOURSTROKE_INLINE Ints load_int8(const std::byte* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
FOURSTROKE_INLINE Shorts load_int8_as_shorts(const std::byte* from) {
  return Shorts(_mm512_cvtepi8_epi16(load_half(from)));
}

FOURSTROKE_INLINE Vec low_float16(Shorts halves) { return _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves))); }
FOURSTROKE_INLINE Vec high_float16(Shorts halves) {
  return _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1));
}

/// Decode has integer products. See quads.h, and avx2.h for what each of the next three functions does.
#define FOURSTROKE_QUADS

FOURSTROKE_INLINE __m128i load_chunk(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

FOURSTROKE_INLINE Ints load_chunks(const std::byte* const* rows, int step, std::int64_t offset) {
  __m512i chunks = _mm512_castsi128_si512(load_chunk(rows[0] + offset));
  chunks = _mm512_inserti32x4(chunks, load_chunk(rows[step] + offset), 1);
  chunks = _mm512_inserti32x4(chunks, load_chunk(rows[2 * step] + offset), 2);
  return Ints(_mm512_inserti32x4(chunks, load_chunk(rows[3 * step] + offset), 3));
}

FOURSTROKE_INLINE void zip_chunks(const std::byte* const* rows, std::int64_t offset, Ints* quads) {
  const Ints words{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const Ints bytes = 0x0C080400 + (words >> 2) * 0x01010101;
  const __m512i gathered = _mm512_permutexvar_epi32(__m512i(words), __m512i(load_chunks(rows, 1, offset)));
  quads[0] = Ints(_mm512_shuffle_epi8(gathered, __m512i(bytes)));
}

FOURSTROKE_INLINE void store_factors(std::byte* to, Ints factors) {
  const Shorts order{0, 4, 2, 6, 8, 12, 10, 14, 16, 20, 18, 22, 24, 28, 26, 30};
  store_half(to, _mm512_castsi512_si256(_mm512_permutexvar_epi16(__m512i(order), __m512i(factors))));
}

inline constexpr int kCodeRegisterRows = 10;

// x86_dots.h builds the integer products from these instructions.
#ifdef FOURSTROKE_ISA_DOT
FOURSTROKE_INLINE Ints vpdpwssd(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
FOURSTROKE_INLINE Ints vpdpbusd(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
FOURSTROKE_INLINE Ints vpmaddwd(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
FOURSTROKE_INLINE Ints vpmaddubsw(Ints a, Ints b) { return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
#endif

FOURSTROKE_ISA_END

#include "cpu/simd/x86_dots.h"
