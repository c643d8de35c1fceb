// The integer products of AVX2 and AVX-512, with VNNI and without. Their headers include this one last, once they have
// wrapped the instructions for their own vectors. portable.h says what ScoreCode, dot_codes() and dot_weights() are.
#pragma once

FOURSTROKE_ISA_BEGIN

#ifdef FOURSTROKE_ISA_DOT

/// VPDPBUSD multiplies unsigned bytes by signed ones.
using ScoreCode = std::int8_t;
inline constexpr int kQueryBias = 128;

/// Adds two products of signed 16-bit numbers to each lane.
FOURSTROKE_INLINE Ints dot_shorts(Ints a, Ints b, Ints sums) { return vpdpwssd(sums, a, b); }
FOURSTROKE_INLINE Ints dot_codes(Ints keys, Ints queries, Ints sums) { return vpdpbusd(sums, queries, keys); }
FOURSTROKE_INLINE Ints dot_weights(Ints values, Ints weights, Ints sums) { return vpdpbusd(sums, weights, values); }

#else

/// VPMADDUBSW saturates on codes that use all 8 bits, so C1 widens them to 16 bits and takes VPMADDWD.
using ScoreCode = std::int16_t;
inline constexpr int kQueryBias = 0;

FOURSTROKE_INLINE Ints dot_shorts(Ints a, Ints b, Ints sums) { return sums + vpmaddwd(a, b); }
FOURSTROKE_INLINE Ints dot_codes(Ints keys, Ints queries, Ints sums) { return dot_shorts(keys, queries, sums); }
FOURSTROKE_INLINE Ints dot_weights(Ints values, Ints weights, Ints sums) {
  return dot_shorts(vpmaddubsw(weights, values), Ints(Shorts{} + 1), sums);
}

#endif

FOURSTROKE_ISA_END
