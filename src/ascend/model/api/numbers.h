// Ascend C's 16-bit floats, and how the model reads and writes numbers of every type.
#pragma once

#include "ascend/model/api/basics.h"

namespace fourstroke::ascend::model {

/// A double holds every value of every type exactly.
void widen(Type type, const uint8_t* source, double* target, uint64_t count);
/// Floats round to nearest, ties to even, and E4M3 overflows to NaN. Integers keep their low bits.
void narrow(Type type, const double* source, uint8_t* target, uint64_t count);

/// narrow() for a constant, whose bits C++17 cannot look at.
constexpr uint16_t narrow_constant(Type type, double value) {
  const int fraction_bits = type == Type::float16 ? 10 : 7;
  const int unit = 1 << fraction_bits, infinity = 0x8000 - unit;
  if (value != value) return 0x7FFF;
  // In units of the least subnormal number. Each halving is then one step of the exponent.
  double size = (value < 0 ? -value : value) * (type == Type::float16 ? 0x1p24 : 0x1p133);
  int bits = 0;
  for (; size >= 2 * unit && bits < infinity; size /= 2) bits += unit;
  if (bits < infinity) {
    const int whole = static_cast<int>(size);
    bits += whole + (size - whole > 0.5 || (size - whole == 0.5 && whole % 2 == 1) ? 1 : 0);
  }
  return static_cast<uint16_t>((value < 0 ? 0x8000 : 0) | (bits < infinity ? bits : infinity));
}

template <Type kType>
struct ShortFloat {
  ShortFloat() = default;

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  constexpr ShortFloat(Number number)
      : bits(__builtin_is_constant_evaluated() ? narrow_constant(kType, number) : narrowed(number)) {}

  template <Type kOther>
  explicit ShortFloat(ShortFloat<kOther> other) : ShortFloat(static_cast<float>(other)) {}

  static uint16_t narrowed(double value) {
    uint16_t result = 0;
    narrow(kType, &value, reinterpret_cast<uint8_t*>(&result), 1);
    return result;
  }

  operator float() const {
    double value = 0;
    widen(kType, reinterpret_cast<const uint8_t*>(&bits), &value, 1);
    return static_cast<float>(value);
  }

  constexpr ShortFloat operator-() const {
    ShortFloat negated = *this;
    negated.bits ^= 0x8000;
    return negated;
  }
  ShortFloat& operator+=(float other) { return *this = *this + other; }
  ShortFloat& operator-=(float other) { return *this = *this - other; }
  ShortFloat& operator*=(float other) { return *this = *this * other; }
  ShortFloat& operator/=(float other) { return *this = *this / other; }

  uint16_t bits;
};

template <Type kType>
inline constexpr Type kTypeOf<ShortFloat<kType>> = kType;

template <class T>
inline constexpr bool kIsShortFloat = kTypeOf<T> == Type::float16 || kTypeOf<T> == Type::bfloat16;

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

using half = fourstroke::ascend::model::ShortFloat<fourstroke::ascend::model::Type::float16>;
using bfloat16_t = fourstroke::ascend::model::ShortFloat<fourstroke::ascend::model::Type::bfloat16>;

// NOLINTEND(readability-identifier-naming)
