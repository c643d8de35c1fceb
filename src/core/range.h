// Half-open integer ranges, and the rounding that tiling needs.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fourstroke {

using std::int32_t;
using std::int64_t;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
constexpr int64_t round_down(int64_t value, int64_t step) { return value - (value % step + step) % step; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr int64_t size() const { return empty() ? 0 : end - begin; }
  [[nodiscard]] constexpr bool contains(int64_t value) const { return begin <= value && value < end; }
  [[nodiscard]] constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
};

constexpr Range intersect(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

/// The least range that covers both.
constexpr Range hull(Range a, Range b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

}  // namespace fourstroke
