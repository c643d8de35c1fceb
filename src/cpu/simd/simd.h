// The vector type of the instruction set being compiled, and the operations that need no intrinsic.
#pragma once

#include <cstring>
#include <utility>

#include FOURSTROKE_ISA_HEADER

FOURSTROKE_ISA_BEGIN

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
using LaneNumbers = std::make_integer_sequence<int, kLanes>;

#ifdef FOURSTROKE_EMBEDDED_BROADCASTS
inline constexpr bool kHasEmbeddedBroadcasts = true;
#else
inline constexpr bool kHasEmbeddedBroadcasts = false;
#endif

template <class Vector = Vec>
FOURSTROKE_INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Stores floats, not bytes as memcpy would, so that the compiler knows that pointers and counts are left alone.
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

/// sum += a * b, by the form of FMA that overwrites the sum. GCC would also use the forms that overwrite a factor,
/// which moves the sums from register to register until one is spilled.
FOURSTROKE_INLINE void fma_in_place(Vec& sum, Vec a, Vec b) {
#if defined(FOURSTROKE_ISA_FEATURES) && defined(__x86_64__) && !defined(__clang__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

FOURSTROKE_INLINE Vec splat(float value) { return value - Vec{}; }

/// sum += *element * b. AVX-512 does that in one instruction, whose operand in memory is broadcast on its way in.
FOURSTROKE_INLINE void fma_broadcast(Vec& sum, const float* element, Vec b) {
#if defined(FOURSTROKE_ISA_FEATURES) && defined(FOURSTROKE_EMBEDDED_BROADCASTS)
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(*element));
#else
  sum = fma(splat(*element), b, sum);
#endif
}

FOURSTROKE_INLINE Vec to_float(Ints values) { return __builtin_convertvector(values, Vec); }
FOURSTROKE_INLINE Vec abs(Vec value) { return Vec(Bits(value) & 0x7FFFFFFFU); }

FOURSTROKE_INLINE Vec load_bfloat16(const std::byte* from) { return Vec(Bits(load_uint16(from)) << 16); }

FOURSTROKE_INLINE void store_bfloat16(std::byte* to, Vec value) {
  const auto bits = Bits(value);
  const auto rounded = Ints((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  store_uint16(to, value == value ? rounded : Ints{} + 0x7FC0);
}

template <int... Lane>
FOURSTROKE_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{Lane...};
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
  static constexpr int straight(int lane) { return from(lane) + lane; }
  static constexpr int crossed(int lane) { return from(lane) + (lane ^ Step); }
};

/// Within each four lanes: the even or odd two of the first vector, then those of the second. This can stand in for the
/// first two levels of a butterfly, and is one instruction on every CPU.
template <int Parity>
constexpr int alternate(int lane) {
  return (lane & 2) / 2 * kLanes + (lane & ~3) + lane % 2 * 2 + Parity;
}

template <int Step = 1>
FOURSTROKE_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto kFirst = Step < 4 ? alternate<0> : Butterfly<Step>::lower;
  constexpr auto kSecond = Step < 4 ? alternate<1> : Butterfly<Step>::upper;
  FOURSTROKE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Step) != 0) continue;
    const Vec a = rows[row];
    const Vec b = rows[row + Step];
    rows[row] = shuffle<kFirst>(a, b, LaneNumbers{});
    rows[row + Step] = shuffle<kSecond>(a, b, LaneNumbers{});
  }
  if constexpr (2 * Step < kLanes) transpose<2 * Step>(rows);
}

/// One level of lane_sums(): adds the lanes of each vector in pairs, and packs the sums of both into one vector.
template <int Step>
FOURSTROKE_INLINE Vec fold(Vec a, Vec b) {
  constexpr auto kFirst = Step < 4 ? alternate<0> : Butterfly<Step>::straight;
  constexpr auto kSecond = Step < 4 ? alternate<1> : Butterfly<Step>::crossed;
  return shuffle<kFirst>(a, b, LaneNumbers{}) + shuffle<kSecond>(a, b, LaneNumbers{});
}

/// Lane l of the result is the sum of all lanes of vectors[l]. With a larger Step, each vector already is the
/// lane_sums<1, Step>() of that many.
template <int Step = 1, int Width = kLanes>
FOURSTROKE_INLINE Vec lane_sums(const Vec* vectors) {
  constexpr int kHalf = Width / 2;
  if constexpr (Width > Step) {
    return fold<kHalf>(lane_sums<Step, kHalf>(vectors), lane_sums<Step, kHalf>(vectors + kHalf / Step));
  }
  return *vectors;
}

FOURSTROKE_INLINE Vec add(Vec a, Vec b) { return a + b; }

/// Gives each lane the Join of all lanes that lie a multiple of Period from it.
template <Vec (*Join)(Vec, Vec), int Period = 1>
FOURSTROKE_INLINE Vec reduce_lanes(Vec value) {
  if constexpr (Period < kLanes) {
    return reduce_lanes<Join, 2 * Period>(
        Join(value, shuffle<Butterfly<Period>::crossed>(value, value, LaneNumbers{})));
  }
  return value;
}

template <Vec (*Join)(Vec, Vec)>
FOURSTROKE_INLINE Vec join_neighbours(Vec a, Vec b) {
  return Join(shuffle<alternate<0>>(a, b, LaneNumbers{}), shuffle<alternate<1>>(a, b, LaneNumbers{}));
}

/// Lane n of the result is the Join of all lanes of vectors[n], for up to four vectors.
template <Vec (*Join)(Vec, Vec), int Count>
FOURSTROKE_INLINE Vec reduce_each(const Vec (&vectors)[Count]) {
  if constexpr (Count == 1) return reduce_lanes<Join>(vectors[0]);
  return reduce_lanes<Join, 4>(join_neighbours<Join>(join_neighbours<Join>(vectors[0], vectors[1 % Count]),
                                                     join_neighbours<Join>(vectors[2 % Count], vectors[3 % Count])));
}

template <int Period>
FOURSTROKE_INLINE Vec periodic_max(Vec value) {
  return reduce_lanes<max, Period>(value);
}

FOURSTROKE_INLINE bool any_lane(Ints lanes) { return periodic_max<1>(lanes != 0 ? splat(1) : Vec{})[0] != 0; }

/// Loads kLanes vectors that lie `stride` floats apart, transposed.
FOURSTROKE_INLINE void load_transposed(const float* from, std::int64_t stride, Vec (&columns)[kLanes]) {
  FOURSTROKE_UNROLL
  for (int row = 0; row < kLanes; ++row) columns[row] = load(from + row * stride);
  transpose(columns);
}

FOURSTROKE_ISA_END
