// The position rule: which keys a query sees by where it stands. Masks narrow this further.
//
// The host, nvcc and the Ascend C compiler all compile this file. So it is C++17, and calls nothing of the standard
// library.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define FOURSTROKE_HOST_DEVICE __host__ __device__ __attribute__((always_inline))
#elif defined(__host_aicore__)
#define FOURSTROKE_HOST_DEVICE __host_aicore__
#else
#define FOURSTROKE_HOST_DEVICE
#endif

namespace fourstroke {

/// The options of the same names. An open side of the window is further than any key.
struct PositionRule {
  bool causal = false;
  std::int64_t window_left = 0, window_right = 0;
  std::int64_t keep_first = 0;
  std::int64_t chunk = 0;  ///< 0: none.

#if __cplusplus >= 202002L
  bool operator==(const PositionRule&) const = default;
#endif
};

/// Keys from `begin` up to `end`. Devices count them in 32 bits.
template <class Index>
struct KeySpan {
  Index begin = 0, end = 0;

  [[nodiscard]] FOURSTROKE_HOST_DEVICE bool empty() const { return end <= begin; }

  /// Those of these keys that lie from `from` up to `to`. Even if there are none, both ends stay within this span, and
  /// `begin` depends on `from` alone.
  [[nodiscard]] FOURSTROKE_HOST_DEVICE KeySpan narrowed(std::int64_t from, std::int64_t to) const {
    const Index first = nearest(from, begin);
    return {first, nearest(to, first)};
  }

 private:
  [[nodiscard]] FOURSTROKE_HOST_DEVICE Index nearest(std::int64_t key, std::int64_t least) const {
    const std::int64_t raised = key < least ? least : key;
    return static_cast<Index>(raised < end ? raised : end);
  }
};

/// Two spans, which may overlap. `kept` never begins after `near`.
template <class Index>
struct SeenKeys {
  KeySpan<Index> kept;  ///< The leading keys that keep_first holds outside the window.
  KeySpan<Index> near;  ///< Those in the window.
};

/// Where the chunk of a position begins. All negative positions count as one chunk, which ends before key 0.
FOURSTROKE_HOST_DEVICE inline std::int64_t chunk_begin(std::int64_t position, std::int64_t chunk) {
  if (position < 0) return -chunk;
  if (position < chunk) return 0;
  // A query and its offset are each below 2^31, so 32 bits will do. A GPU has to call a subroutine to divide 64.
  return position - static_cast<std::uint32_t>(position) % static_cast<std::uint32_t>(chunk);
}

/// What one position sees of the `valid` keys, if it is given as both `low` and `high`.
///
/// Otherwise the spans begin as they do for `low`, and end as they do for `high`. Both ends grow with the position. So
/// (first, last) gives the keys that any position from first to last sees, and (last, first) those that all of them
/// see.
template <class Index>
FOURSTROKE_HOST_DEVICE inline SeenKeys<Index> seen_keys(const PositionRule& rule, std::int64_t low, std::int64_t high,
                                                        KeySpan<Index> valid) {
  std::int64_t begin = valid.begin;
  std::int64_t end = rule.causal ? high + 1 : valid.end;
  if (rule.chunk != 0) {
    begin = chunk_begin(low, rule.chunk);
    const std::int64_t chunk_end = chunk_begin(high, rule.chunk) + rule.chunk;
    if (chunk_end < end) end = chunk_end;
  }
  const std::int64_t window_begin = low - rule.window_left;
  const std::int64_t window_end = high + rule.window_right + 1;
  return {valid.narrowed(begin, rule.keep_first < end ? rule.keep_first : end),
          valid.narrowed(window_begin < begin ? begin : window_begin, window_end < end ? window_end : end)};
}

}  // namespace fourstroke
