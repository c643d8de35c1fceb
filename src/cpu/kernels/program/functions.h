// What a program's operations do to one vector. A truth value is the integer 0 or 1.
#pragma once

#include <cmath>

#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN
namespace program {

FOURSTROKE_INLINE Vec same(Vec a) { return a; }

// ---- Floats ----

FOURSTROKE_INLINE Vec subtract(Vec a, Vec b) { return a - b; }
FOURSTROKE_INLINE Vec multiply(Vec a, Vec b) { return a * b; }
FOURSTROKE_INLINE Vec divide(Vec a, Vec b) { return a / b; }
FOURSTROKE_INLINE Vec negate(Vec a) { return -a; }
/// NaN if either is.
FOURSTROKE_INLINE Vec maximum(Vec a, Vec b) { return ((a > b) | (a != a)) != 0 ? a : b; }
FOURSTROKE_INLINE Vec minimum(Vec a, Vec b) { return ((a < b) | (a != a)) != 0 ? a : b; }

FOURSTROKE_INLINE Vec exp(Vec x) {
  // x = n ln 2 + r, where ln 2 comes in two parts so that r keeps its bits. Beyond the clamp, the result is 0 or
  // infinite.
  const Vec clamped = minimum(maximum(x, splat(-110)), splat(90));
  const Vec shifted = fma(clamped, splat(1.44269504F), splat(0x1.8p23F));
  const Vec n = shifted - 0x1.8p23F;
  const Vec r = fma(n, splat(-1.42860677e-6F), fma(n, splat(-0.693145752F), clamped));
  Vec series = splat(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, r, splat(term));
  }
  // 2^n in two factors, since n may lie outside the exponents of a float.
  const Ints whole = Ints(Bits(shifted) - 0x4B400000);
  const Ints half = whole >> 1;
  return series * Vec((Bits(half) + 127) << 23) * Vec((Bits(whole) - Bits(half) + 127) << 23);
}

FOURSTROKE_INLINE Vec log(Vec x) {
  // x = 2^n m with m near 1, and log m = 2 atanh(s) for s = (m - 1) / (m + 1).
  const Ints subnormal = x < 0x1p-126F;
  const auto bits = Bits(subnormal != 0 ? x * 0x1p23F : x);
  const Ints exponent = Ints(bits - 0x3F3504F3) >> 23;
  const Vec f = Vec(bits - (Bits(exponent) << 23)) - 1;
  const Vec n = to_float(exponent - (subnormal & 23));
  const Vec s = f / (f + 2);
  const Vec square = s * s;
  Vec series = splat(2.0F / 9);
  for (const float term : {2.0F / 7, 2.0F / 5, 2.0F / 3}) series = fma(series, square, splat(term));
  // 2 s = f - s f, and f is exact.
  const Vec result = fma(n, splat(0.693145752F), fma(n, splat(1.42860677e-6F), fma(s, fma(series, square, -f), f)));
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(std::numeric_limits<float>::quiet_NaN()) : x;
  return ((x > 0) & (x < kInfinity)) != 0 ? result : special;
}

/// For the standard library's functions. The compiler turns the roundings and the square root into vector instructions.
template <float (*Function)(float)>
FOURSTROKE_INLINE Vec each_lane(Vec a) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = Function(a[lane]);
  return result;
}

template <float (*Function)(float, float)>
FOURSTROKE_INLINE Vec each_pair(Vec a, Vec b) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = Function(a[lane], b[lane]);
  return result;
}

// ---- Comparisons, of either type ----

template <class T>
FOURSTROKE_INLINE Vec less(Vec a, Vec b) {
  return Vec((T(a) < T(b)) & 1);
}
template <class T>
FOURSTROKE_INLINE Vec less_equal(Vec a, Vec b) {
  return Vec((T(a) <= T(b)) & 1);
}
template <class T>
FOURSTROKE_INLINE Vec equal(Vec a, Vec b) {
  return Vec((T(a) == T(b)) & 1);
}
template <class T>
FOURSTROKE_INLINE Vec not_equal(Vec a, Vec b) {
  return Vec((T(a) != T(b)) & 1);
}

// ---- Integers ----

FOURSTROKE_INLINE Vec bit_and(Vec a, Vec b) { return Vec(Bits(a) & Bits(b)); }
FOURSTROKE_INLINE Vec bit_or(Vec a, Vec b) { return Vec(Bits(a) | Bits(b)); }
FOURSTROKE_INLINE Vec bit_xor(Vec a, Vec b) { return Vec(Bits(a) ^ Bits(b)); }
FOURSTROKE_INLINE Vec int_maximum(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }
FOURSTROKE_INLINE Vec int_minimum(Vec a, Vec b) { return Vec(Ints(a) < Ints(b) ? Ints(a) : Ints(b)); }
FOURSTROKE_INLINE Vec shift_right(Vec a, Vec b) { return Vec(Ints(a) >> Ints(Bits(b) < 31 ? Bits(b) : Bits{} + 31)); }
FOURSTROKE_INLINE Vec int_to_float(Vec a) { return to_float(Ints(a)); }

/// The result of an operation that can fail. `fault` is negative in the lanes where it has.
struct Checked {
  Ints value, fault;
};

FOURSTROKE_INLINE Checked int_add(Ints a, Ints b) {
  const auto sum = Ints(Bits(a) + Bits(b));
  return {sum, (a ^ sum) & (b ^ sum)};
}

FOURSTROKE_INLINE Checked int_subtract(Ints a, Ints b) {
  const auto difference = Ints(Bits(a) - Bits(b));
  return {difference, (a ^ b) & (a ^ difference)};
}

FOURSTROKE_INLINE Checked int_abs(Ints a, Ints /*unused*/) {
  const Ints magnitude = a < 0 ? Ints(-Bits(a)) : a;
  return {magnitude, magnitude};
}

FOURSTROKE_INLINE Checked int_multiply(Ints a, Ints b) {
  // A product that has wrapped lies at least 2^32 from the true one, which floats can tell.
  const auto product = Ints(Bits(a) * Bits(b));
  return {product, abs(to_float(a) * to_float(b) - to_float(product)) > 0x1p31F};
}

/// Rounds down. A double's quotient of two such integers never rounds across a whole number.
FOURSTROKE_INLINE Checked int_divide(Ints a, Ints b) {
  const Ints fault = (b == 0) | ((a == std::numeric_limits<int32_t>::min()) & (b == -1));
  const Ints divisor = fault != 0 ? Ints{} + 1 : b;
  int32_t dividends[kLanes], divisors[kLanes], quotients[kLanes];
  std::memcpy(dividends, &a, sizeof a);
  std::memcpy(divisors, &divisor, sizeof divisor);
  FOURSTROKE_PRAGMA(GCC unroll 1)  // GCC would unroll the loop completely, and then fail to vectorize it.
  for (int lane = 0; lane < kLanes; ++lane) {
    quotients[lane] = static_cast<int32_t>(static_cast<double>(dividends[lane]) / divisors[lane]);
  }
  const auto truncated = load<Ints>(quotients);
  return {truncated + ((truncated * divisor != a) & ((a ^ divisor) < 0)), fault};
}

FOURSTROKE_INLINE Checked shift_left(Ints a, Ints b) {
  const Ints by = b & 31;
  const auto shifted = Ints(Bits(a) << Bits(by));
  return {shifted, (by != b) | (shifted >> by != a)};
}

/// Truncates. PyTorch gives a huge integer for what is not finite, as for log(0) in a branch that where() then drops.
FOURSTROKE_INLINE Checked float_to_int(Ints bits, Ints /*unused*/) {
  const auto a = Vec(bits);
  const Ints fits = abs(a) < 0x1p31F;
  const Vec huge = a > 0 ? splat(0x1p30F) : splat(-0x1p30F);
  return {__builtin_convertvector(fits != 0 ? a : huge, Ints), ~fits & (abs(a) < kInfinity)};
}

/// A negative index counts from the end.
FOURSTROKE_INLINE Checked wrap_index(Ints index, Ints size) {
  const auto wrapped = Ints(Bits(index) + Bits((index >> 31) & size));
  const Ints fault = (wrapped < 0) | (wrapped >= size);
  return {wrapped & ~fault, fault};
}

}  // namespace program
FOURSTROKE_ISA_END
