// What a mask does to whole areas of the score matrix, found out once for all heads and tasks.
#pragma once

#include <atomic>

#include "plan/cpu/mask_cells.h"

namespace fourstroke::cpu {

/// What the elements of an area do. The bits of two areas can be joined with `|`.
using Coverage = std::uint8_t;
inline constexpr Coverage kUnknown = 0;
inline constexpr Coverage kClear = 1;   ///< This bit says that an element does not hide its key.
inline constexpr Coverage kHidden = 2;  ///< This one, that an element hides its key or adds to its score.
inline constexpr Coverage kMixed = 3;

/// Elements of a mask or a block mask for one sequence.
struct MaskArea {
  int64_t sequence;
  Range heads, rows, columns;
};

/// Reads the area until it is known to be mixed.
Coverage scan_mask(const Table& mask, MaskArea area);

/// The Coverage of each cell of the mask. Whichever worker first needs a cell scans it, along with its neighbours in
/// the row, so parts of the mask that no task asks about are never read. Two workers may do that at once, to the same
/// effect.
class MaskSummary {
 public:
  /// `room` is what the plan has set aside. A run whose mask is broadcast less than the planned one may need more, and
  /// then goes without.
  MaskSummary(const Problem& problem, const Table& mask, std::span<std::byte> room);

  /// Null if the run goes without.
  [[nodiscard]] const MaskSummary* if_any() const { return cells_ != nullptr ? this : nullptr; }

  /// For each cell of the area's columns, the Coverage of all cells that its heads and rows touch.
  void read(const MaskArea& area, std::span<std::uint8_t> columns) const;

 private:
  void fill(const MaskArea& area, std::atomic<std::uint8_t>* row) const;

  const Problem& problem_;
  const Table& mask_;
  MaskCells shape_;
  std::atomic<std::uint8_t>* cells_ = nullptr;
};

/// The blocks of `size` that a range touches.
inline Range in_blocks(Range range, int64_t size) { return {range.begin / size, ceil_div(range.end, size)}; }

}  // namespace fourstroke::cpu
