// How the few-row kernel reads K and V straight from the cache: a chunk of a row becomes two vectors of float32.
#pragma once

#include "cpu/kernels/rows.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int64_t kChunk = int64_t{2} * kLanes;

struct Chunk {
  Vec vectors[2];
};

template <DType Type>
struct PlainCodec {
  static constexpr int64_t kBytes = kChunk * size_of(Type);
  static constexpr bool kEvenOdd = false;

  FOURSTROKE_INLINE static Chunk decode(const std::byte* from) {
    return {load_as<Type>(from), load_as<Type>(from + kBytes / 2)};
  }
};

/// A pair of bfloat16 widens with one shift and one mask, half the work of keeping its order. So the first vector
/// holds the even elements and the second the odd ones, and Q and O are held in the same order.
struct Bfloat16Codec {
  static constexpr int64_t kBytes = kChunk * 2;
  static constexpr bool kEvenOdd = true;

  FOURSTROKE_INLINE static Chunk decode(const std::byte* from) {
    const auto pairs = load<Bits>(from);
    return {Vec(pairs << 16), Vec(pairs & 0xFFFF0000U)};
  }
};

struct ElementOrder {
  static constexpr int even(int lane) { return 2 * lane; }
  static constexpr int odd(int lane) { return 2 * lane + 1; }
  static constexpr int first_half(int lane) { return lane / 2 + lane % 2 * kLanes; }
  static constexpr int second_half(int lane) { return first_half(lane) + kLanes / 2; }
};

FOURSTROKE_INLINE Chunk to_even_odd(Chunk chunk) {
  const auto [a, b] = chunk.vectors;
  return {shuffle<ElementOrder::even>(a, b, LaneNumbers{}), shuffle<ElementOrder::odd>(a, b, LaneNumbers{})};
}

FOURSTROKE_INLINE Chunk from_even_odd(Chunk chunk) {
  const auto [a, b] = chunk.vectors;
  return {shuffle<ElementOrder::first_half>(a, b, LaneNumbers{}),
          shuffle<ElementOrder::second_half>(a, b, LaneNumbers{})};
}

FOURSTROKE_ISA_END
