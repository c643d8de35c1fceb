// The shape of a mask's summary, which cpu/mask_summary.h fills in and reads. It has a byte for each cell of 16 x 16.
#pragma once

#include "core/problem.h"

namespace fourstroke::cpu {

inline constexpr int64_t kCellSide = 16;

/// The extents of the summary's four axes. One along which the mask is broadcast has a single cell.
struct MaskCells {
  int64_t batch = 0, heads = 0, rows = 0, columns = 0;

  MaskCells() = default;
  MaskCells(const Problem& problem, const TableForm& mask)
      : batch(mask.strides[0] == 0 ? 1 : problem.batch()),
        heads(mask.strides[1] == 0 ? 1 : problem.heads),
        rows(mask.strides[2] == 0 ? 1 : ceil_div(problem.max_q_len, kCellSide)),
        columns(mask ? ceil_div(problem.kv_capacity, kCellSide) : 0) {}

  /// 0 for a mask of over 2^31 elements. That gets no summary, so that the workspace stays small.
  [[nodiscard]] int64_t bytes() const {
    const double cells = static_cast<double>(batch * heads) * static_cast<double>(rows * columns);
    return cells <= 0x1p23 ? static_cast<int64_t>(cells) : 0;
  }
};

}  // namespace fourstroke::cpu
