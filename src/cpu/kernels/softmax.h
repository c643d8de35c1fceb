// V1, the online softmax, for scores in which each vector lane belongs to one row.
#pragma once

#include "core/numbers.h"
#include "core/range.h"
#include "cpu/simd/simd.h"

FOURSTROKE_ISA_BEGIN

/// e^x for x <= 0, within 2e-7. Exactly 1 at 0, NaN for NaN, and exactly 0 below e^-80: weights any smaller would
/// make subnormal products, which many CPUs take a hundred cycles over.
FOURSTROKE_INLINE Vec exp_nonpositive(Vec x) {
  const Vec log2_e = splat(1.44269504F);
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits; the 127 makes that an exponent field.
  const Vec shifter = splat(12582912.0F + 127);
  const Vec shifted = fma(x, log2_e, shifter);
  const Vec fraction = fma(x, log2_e, shifter - shifted);
  // The minimax polynomial of 2^f on [-1/2, 1/2] whose constant term is 1.
  Vec power = fma(splat(0.00132647273F), fraction, splat(0.00967151299F));
  power = fma(power, fraction, splat(0.0555073358F));
  power = fma(power, fraction, splat(0.240222424F));
  power = fma(power, fraction, splat(0.693147004F));
  power = fma(power, fraction, splat(1));
  return x < -80.0F ? Vec{} : power * Vec(Bits(shifted) << 23);
}

FOURSTROKE_INLINE Vec tanh(Vec x) {
  // Near 0 the quotient below loses its leading digits, and a soft cap keeps most scores there: use Taylor's series.
  const Vec square = x * x;
  Vec series = fma(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = fma(series, square, splat(2.0F / 15));
  series = fma(series, square, splat(-1.0F / 3));
  const Vec decay = exp_nonpositive(-2 * abs(x));
  const Vec quotient = (1 - decay) / (1 + decay);
  return square < 0.09F ? fma(series * square, x, x) : Vec(Bits(quotient) | (Bits(x) & 0x80000000U));
}

inline void apply_softcap(float* scores, int64_t count, float cap) {
  const float inverse = 1 / cap;
  for (int64_t n = 0; n < count; n += kLanes) store(scores + n, cap * tanh(load(scores + n) * inverse));
}

/// A hidden key's score is replaced, not added to: it may be NaN.
FOURSTROKE_INLINE Vec add_bias(Vec score, Vec bias) { return bias == -kInfinity ? bias : score + bias; }

/// Turns `steps` x Width vectors of scores into weights, and carries each lane's running maximum and sum forward.
/// `rescale` receives what V2 multiplies the old accumulators by. Lanes Period apart share one maximum.
template <int Width, int Period = kLanes>
FOURSTROKE_INLINE void online_softmax(const float* scores, int64_t steps, float* weights, float* row_max,
                                      float* row_sum, Vec (&rescale)[Width]) {
  Vec reference[Width];
  Vec sums[Width] = {};
  FOURSTROKE_UNROLL
  for (int64_t n = 0; n < Width; ++n) reference[n] = load(row_max + n * kLanes);
  for (int64_t step = 0; step < steps; ++step) {
    FOURSTROKE_UNROLL
    for (int64_t n = 0; n < Width; ++n) reference[n] = max(load(scores + (step * Width + n) * kLanes), reference[n]);
  }
  FOURSTROKE_UNROLL
  for (int64_t n = 0; n < Width; ++n) {
    const Vec new_max = periodic_max<Period>(reference[n]);
    // A row that has seen no key yet must get weights of 0, not exp(-inf + inf).
    reference[n] = new_max == -kInfinity ? Vec{} : new_max;
    rescale[n] = exp_nonpositive(load(row_max + n * kLanes) - reference[n]);
    store(row_max + n * kLanes, new_max);
  }
  for (int64_t step = 0; step < steps; ++step) {
    FOURSTROKE_UNROLL
    for (int64_t n = 0; n < Width; ++n) {
      const Vec weight = exp_nonpositive(load(scores + (step * Width + n) * kLanes) - reference[n]);
      store(weights + (step * Width + n) * kLanes, weight);
      sums[n] += weight;
    }
  }
  FOURSTROKE_UNROLL
  for (int64_t n = 0; n < Width; ++n) store(row_sum + n * kLanes, fma(load(row_sum + n * kLanes), rescale[n], sums[n]));
}

/// A hidden key has weight 0, but 0 times a NaN in its value is NaN. Testing every value would slow every call, so
/// kernels look at their finished accumulators, and only if they must, go over the keys again with care.
inline bool all_finite(const float* values, int64_t count) {
  Bits flaws{};
  for (int64_t n = 0; n < count; n += kLanes) flaws |= Bits(~(abs(load(values + n)) < kInfinity));
  for (int lane = 0; lane < kLanes; ++lane) {
    if (flaws[lane] != 0) return false;
  }
  return true;
}

FOURSTROKE_ISA_END
