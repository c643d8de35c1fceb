// Reads of a captured tensor, and sums into its gradient, a vector at a time where the offsets allow it.
#pragma once

#include "cpu/kernels/program/functions.h"
#include "cpu/program/operations.h"

FOURSTROKE_ISA_BEGIN
namespace program {

/// How the offsets within every vector run. A table of distances has them rising or falling, and level once the
/// distance is clamped or falls into a wide bucket.
enum class Pattern : std::uint8_t { outside, level, rising, falling, scattered };

inline Pattern pattern_of(Words offsets, int64_t count, int32_t size) {
  const auto lanes = Bits(lane_numbers(LaneNumbers{}));
  Bits largest{}, not_level{}, not_rising{}, not_falling{};
  for (int64_t n = 0; n < count; n += kLanes) {
    const auto own = load<Bits>(offsets.at(n));
    const Bits steps = own - read<std::uint32_t>(offsets.at(n));
    largest = own > largest ? own : largest;
    not_level |= steps;
    not_rising |= steps - lanes;
    not_falling |= steps + lanes;
  }
  if (any_lane(largest >= static_cast<std::uint32_t>(size))) return Pattern::outside;
  if (!any_lane(Ints(not_level))) return Pattern::level;
  if (!any_lane(Ints(not_rising))) return Pattern::rising;
  return any_lane(Ints(not_falling)) ? Pattern::scattered : Pattern::falling;
}

constexpr int mirrored(int lane) { return kLanes - 1 - lane; }
FOURSTROKE_INLINE Vec reversed(Vec value) { return shuffle<mirrored>(value, value, LaneNumbers{}); }

/// Plain loads, since the gather instructions are slower on many CPUs.
template <class Stored, int... Lane>
FOURSTROKE_INLINE Bits gather_lanes(const std::byte* table, const float* offsets,
                                    std::integer_sequence<int, Lane...> /*lanes*/) {
  return Bits{read<Stored>(table + sizeof(Stored) * read<std::uint32_t>(offsets + Lane))...};
}

/// Elements of 16 bits are bfloat16.
template <class Stored>
bool gather(const OperationArguments& arguments, const std::byte* table, int32_t size) {
  constexpr int kShift = 32 - 8 * sizeof(Stored);
  const auto [offsets, b, c, out, count, immediate, faults] = arguments;
  const Pattern pattern = pattern_of(offsets, count, size);
  if (pattern == Pattern::outside) return false;
  for (int64_t n = 0; n < count; n += kLanes) {
    const std::byte* least =
        table + sizeof(Stored) * (read<std::uint32_t>(offsets.at(n)) - (pattern == Pattern::falling ? kLanes - 1 : 0));
    if (pattern == Pattern::scattered) {
      store(out + n, Vec(gather_lanes<Stored>(table, offsets.at(n), LaneNumbers{}) << kShift));
    } else if (pattern == Pattern::level) {
      store(out + n, Vec((Bits{} + read<Stored>(least)) << kShift));
    } else {
      const Vec run = kShift == 0 ? load(least) : load_bfloat16(least);
      store(out + n, pattern == Pattern::rising ? run : reversed(run));
    }
  }
  return true;
}

template <Pattern Kind>
void scatter_as(Words offsets, Words values, int64_t count, double* sums) {
  // Neighbouring vectors overlap in part, and a load that overlaps a recent store in part has to wait for it. So the
  // vectors are taken far apart.
  constexpr int64_t kApart = int64_t{16} * kLanes;
  for (int64_t first = 0; first < kApart; first += kLanes) {
    for (int64_t n = first; n < count; n += kApart) {
      double* least = sums + read<int32_t>(offsets.at(n)) - (Kind == Pattern::falling ? kLanes - 1 : 0);
      const Vec own = load(values.at(n));
      if constexpr (Kind == Pattern::level) {
        *least += reduce_lanes<add>(own)[0];
      } else {
        float terms[kLanes];
        store(terms, Kind == Pattern::falling ? reversed(own) : own);
        FOURSTROKE_PRAGMA(GCC unroll 1)  // GCC would unroll the loop completely, and then fail to vectorize it.
        for (int lane = 0; lane < kLanes; ++lane) least[lane] += terms[lane];
      }
    }
  }
}

inline bool scatter(Words offsets, Words values, int64_t count, double* sums, int32_t size) {
  const Pattern pattern = pattern_of(offsets, count, size);
  if (pattern == Pattern::level) scatter_as<Pattern::level>(offsets, values, count, sums);
  if (pattern == Pattern::rising) scatter_as<Pattern::rising>(offsets, values, count, sums);
  if (pattern == Pattern::falling) scatter_as<Pattern::falling>(offsets, values, count, sums);
  return pattern != Pattern::outside && pattern != Pattern::scattered;
}

}  // namespace program
FOURSTROKE_ISA_END
