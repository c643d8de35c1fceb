// Stands in for the compiler's header, so that the AVX-512 kernels run unchanged on a CPU without those instructions.
// It holds only the intrinsics that they use, each as a loop over lanes that follows Intel's description of it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "core/numbers.h"

// NOLINTBEGIN(readability-identifier-naming): the names are Intel's.

using __m256i = long long __attribute__((vector_size(32), may_alias));
using __m512i = long long __attribute__((vector_size(64), may_alias));
using __m512 = float __attribute__((vector_size(64), may_alias));

inline constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace lanes {

using U16x16 = std::uint16_t __attribute__((vector_size(32)));
using U32x16 = std::uint32_t __attribute__((vector_size(64)));

/// Never inlined: the kernels unroll their loops, and each copy of this one would slow the build.
template <class Vector, class Lane>
[[gnu::noinline]] Vector each(const Lane& lane) {
  Vector result{};
  for (int n = 0; n < static_cast<int>(sizeof result / sizeof result[0]); ++n) result[n] = lane(n);
  return result;
}

}  // namespace lanes

inline __m256i _mm256_loadu_si256(const void* from) { return fourstroke::read<__m256i>(from); }
inline void _mm256_storeu_si256(void* to, __m256i value) { fourstroke::write(to, value); }

/// Rounds once.
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return lanes::each<__m512>([&](int n) { return std::fma(a[n], b[n], c[n]); });
}

/// Gives the second operand if either is NaN or both are zero.
inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
  return lanes::each<__m512>([&](int n) { return a[n] > b[n] ? a[n] : b[n]; });
}

/// Extends with zeros.
inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
  return __m512i(lanes::each<lanes::U32x16>([&](int n) { return lanes::U16x16(a)[n]; }));
}

/// Truncates, without saturating.
inline __m256i _mm512_cvtepi32_epi16(__m512i a) {
  return __m256i(lanes::each<lanes::U16x16>([&](int n) { return static_cast<std::uint16_t>(lanes::U32x16(a)[n]); }));
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return lanes::each<__m512>([&](int n) { return fourstroke::float16_to_float(lanes::U16x16(a)[n]); });
}

inline __m256i _mm512_cvtps_ph(__m512 a, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) std::abort();
  return __m256i(lanes::each<lanes::U16x16>([&](int n) { return fourstroke::float_to_float16(a[n]); }));
}

// NOLINTEND(readability-identifier-naming)
