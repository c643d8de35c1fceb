// The vector type of the instruction set being compiled, and the operations that need no intrinsic.
#pragma once

#include <cstring>
#include <utility>

#include FOURSTROKE_ISA_HEADER

FOURSTROKE_ISA_BEGIN

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
using LaneNumbers = std::make_integer_sequence<int, kLanes>;

template <class Vector = Vec>
FOURSTROKE_INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Typed, so that the compiler knows that a store leaves pointers and counts alone.
FOURSTROKE_INLINE void store(float* to, Vec value) {
  using Unaligned [[gnu::aligned(4)]] = Vec;
  *reinterpret_cast<Unaligned*>(to) = value;
}

/// Makes a loaded vector stay in a register. GCC would load it again for each FMA, and run out of load ports.
FOURSTROKE_INLINE Vec pinned(Vec value) {
#if defined(FOURSTROKE_ISA_FEATURES) && defined(__x86_64__) && !defined(__clang__)
  asm("" : "+v"(value));
#endif
  return value;
}

FOURSTROKE_INLINE Vec splat(float value) { return value - Vec{}; }
FOURSTROKE_INLINE Vec to_float(Ints values) { return __builtin_convertvector(values, Vec); }
FOURSTROKE_INLINE Vec abs(Vec value) { return Vec(Bits(value) & 0x7FFFFFFFU); }

FOURSTROKE_INLINE Vec load_bfloat16(const std::byte* from) { return Vec(Bits(load_uint16(from)) << 16); }

FOURSTROKE_INLINE void store_bfloat16(std::byte* to, Vec value) {
  const auto bits = Bits(value);
  const auto rounded = Ints((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  store_uint16(to, value == value ? rounded : Ints{} + 0x7FC0);
}

/// Lane l of the result is lane Source(l) of a and b laid end to end.
template <int (*Source)(int), int... Lane>
FOURSTROKE_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, Source(Lane)>::value...});
#endif
}

/// The shuffles of a butterfly network, which pairs the lanes that lie Step apart. The upper lane of each pair comes
/// from the second vector.
template <int Step>
struct Butterfly {
  static constexpr int from(int lane) { return (lane & Step) != 0 ? kLanes : 0; }
  static constexpr int lower(int lane) { return from(lane) + (lane & ~Step); }
  static constexpr int upper(int lane) { return from(lane) + (lane | Step); }
  static constexpr int crossed(int lane) { return from(lane) + (lane ^ Step); }
};

template <int Step, int... Lane>
FOURSTROKE_INLINE Vec blend(Vec lower, Vec upper, std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{(Lane & Step)...} != 0 ? upper : lower;
}

template <int Step = kLanes / 2>
FOURSTROKE_INLINE void transpose(Vec (&rows)[kLanes]) {
  FOURSTROKE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Step) != 0) continue;
    const Vec a = rows[row];
    const Vec b = rows[row + Step];
    rows[row] = shuffle<Butterfly<Step>::lower>(a, b, LaneNumbers{});
    rows[row + Step] = shuffle<Butterfly<Step>::upper>(a, b, LaneNumbers{});
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows);
}

/// Lane l of the result is the sum of all lanes of vectors[l]. Uses kLanes vectors up.
template <int Step = kLanes / 2>
FOURSTROKE_INLINE Vec lane_sums(Vec* vectors) {
  FOURSTROKE_UNROLL
  for (int n = 0; n < Step; ++n) {
    vectors[n] = blend<Step>(vectors[n], vectors[n + Step], LaneNumbers{}) +
                 shuffle<Butterfly<Step>::crossed>(vectors[n], vectors[n + Step], LaneNumbers{});
  }
  if constexpr (Step > 1) return lane_sums<Step / 2>(vectors);
  return vectors[0];
}

/// Gives each lane the maximum of all lanes that lie a multiple of Period from it.
template <int Period>
FOURSTROKE_INLINE Vec periodic_max(Vec value) {
  if constexpr (Period < kLanes) {
    return periodic_max<2 * Period>(max(value, shuffle<Butterfly<Period>::crossed>(value, value, LaneNumbers{})));
  }
  return value;
}

/// Loads kLanes vectors that lie `pitch` floats apart, transposed.
FOURSTROKE_INLINE void load_transposed(const float* from, std::int64_t pitch, Vec (&columns)[kLanes]) {
  FOURSTROKE_UNROLL
  for (int row = 0; row < kLanes; ++row) columns[row] = load(from + row * pitch);
  transpose(columns);
}

FOURSTROKE_ISA_END
