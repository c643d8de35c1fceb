// Seeded numbers that are the same with every standard library and on every CPU.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace fourstroke::test {

/// Mixes coordinates into a seed, so that an element's value follows from what it is and not from where it is stored.
template <class... Coordinate>
std::uint64_t hash(std::uint64_t seed, Coordinate... coordinates) {
  for (const std::uint64_t coordinate : {static_cast<std::uint64_t>(coordinates)...}) {
    seed = (seed + coordinate + 1) * 0x9E3779B97F4A7C15U;
    seed = (seed ^ seed >> 32) * 0xD6E8FEB86659FD93U;
    seed ^= seed >> 32;
  }
  return seed;
}

/// Nearly normal, with mean 0 and variance 1: the sum of four uniform numbers.
inline double normal(std::uint64_t bits) {
  const std::uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return (static_cast<double>(sum) - 131070) / 37837.2;
}

class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t bits() { return hash(seed_, 0, ++drawn_); }
  /// Ends included.
  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

}  // namespace fourstroke::test
