// Ascend C's 16-bit floats, and how the model reads and writes numbers of every type.
#pragma once

#include "ascend/model/api/basics.h"

namespace fourstroke::ascend::model {

/// A double holds every value of every type exactly.
void widen(Type type, const uint8_t* source, double* target, uint64_t count);
/// Floats round to nearest, ties to even, and E4M3 overflows to NaN. Integers keep their low bits.
void narrow(Type type, const double* source, uint8_t* target, uint64_t count);

template <Type kType>
struct ShortFloat {
  ShortFloat() = default;

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  ShortFloat(Number number) {
    const auto value = static_cast<double>(number);
    narrow(kType, &value, reinterpret_cast<uint8_t*>(&bits), 1);
  }

  operator float() const {
    double value = 0;
    widen(kType, reinterpret_cast<const uint8_t*>(&bits), &value, 1);
    return static_cast<float>(value);
  }

  ShortFloat operator-() const { return -static_cast<float>(*this); }
  ShortFloat& operator+=(float other) { return *this = *this + other; }
  ShortFloat& operator-=(float other) { return *this = *this - other; }
  ShortFloat& operator*=(float other) { return *this = *this * other; }
  ShortFloat& operator/=(float other) { return *this = *this / other; }

  uint16_t bits;
};

template <Type kType>
inline constexpr Type kTypeOf<ShortFloat<kType>> = kType;

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

using half = fourstroke::ascend::model::ShortFloat<fourstroke::ascend::model::Type::float16>;
using bfloat16_t = fourstroke::ascend::model::ShortFloat<fourstroke::ascend::model::Type::bfloat16>;

// NOLINTEND(readability-identifier-naming)
