// A matrix of 16 rows that is spread over the registers of a warp, in the layout that mma.sync and wgmma share.
//
// Each block of 8 columns gives a lane four numbers. The four lanes of a quad hold the same two rows:
//
//                columns  0 1    2 3    4 5    6 7  |  8 9   ...
//     rows 0 and 8       lane 0 lane 1 lane 2 lane 3 | lane 0
//     rows 1 and 9       lane 4 lane 5 lane 6 lane 7 | lane 4
//     ...
//
// A lane's two rows are its halves 0 and 1.
#pragma once

#include <cmath>

#include "cuda/kernels/arrays.h"

namespace fourstroke::cuda {

/// In float32: the result of a product.
template <int kColumns>
struct Fragment {
  static constexpr int kBlocks = kColumns / 8;
  static constexpr int kPerRow = kColumns / 4;  ///< How many numbers of a row one lane holds.
  float blocks[kBlocks][4];

  /// The lane's number n in one of its rows.
  FOURSTROKE_DEVICE float& at(int half, int n) { return blocks[n / 2][2 * half + n % 2]; }
  /// How many columns that number lies to the right of the lane's first.
  static FOURSTROKE_DEVICE int offset_of(int n) { return n / 2 * 8 + n % 2; }

  /// Sets number = change(number, its offset) along one of the lane's rows.
  template <class Change>
  FOURSTROKE_DEVICE void change_row(int half, const Change& change) {
    FOURSTROKE_UNROLL
    for (int n = 0; n < kPerRow; ++n) at(half, n) = change(at(half, n), offset_of(n));
  }

  /// Sets number = change(number) in both rows.
  template <class Change>
  FOURSTROKE_DEVICE void change_all(const Change& change) {
    FOURSTROKE_UNROLL
    for (int n = 0; n < 4 * kBlocks; ++n) blocks[n / 4][n % 4] = change(blocks[n / 4][n % 4]);
  }

  FOURSTROKE_DEVICE void scale_rows(const float (&factors)[2]) {
    FOURSTROKE_UNROLL
    for (auto& block : blocks) {
      FOURSTROKE_UNROLL
      for (int i = 0; i < 4; ++i) block[i] *= factors[i / 2];
    }
  }
};

/// In pairs of 16-bit floats: the left operand of a product, which takes 16 columns in each step.
template <DType kType, int kColumns>
struct OperandFragment {
  static constexpr int kSteps = kColumns / 16;
  uint32_t steps[kSteps][4];

  /// A lane holds the same elements in both layouts. So S becomes P without leaving its registers.
  FOURSTROKE_DEVICE void round_from(const Fragment<kColumns>& exact) {
    FOURSTROKE_UNROLL
    for (int n = 0; n < 4 * kSteps; ++n) {
      const float* pair = &exact.blocks[n / 2][n % 2 * 2];
      steps[n / 4][n % 4] = ptx::cvt_x2<kType>(pair[0], pair[1]);
    }
  }
};

/// Over the four lanes that share a row.
FOURSTROKE_DEVICE float quad_max(float value) {
  value = fmaxf(value, ptx::shfl_bfly(value, 1));
  return fmaxf(value, ptx::shfl_bfly(value, 2));
}
FOURSTROKE_DEVICE float quad_sum(float value) {
  value += ptx::shfl_bfly(value, 1);
  return value + ptx::shfl_bfly(value, 2);
}

FOURSTROKE_DEVICE float warp_max(float value) {
  for (int mask = 1; mask < 32; mask *= 2) value = fmaxf(value, ptx::shfl_bfly(value, mask));
  return value;
}
FOURSTROKE_DEVICE float warp_sum(float value) {
  for (int mask = 1; mask < 32; mask *= 2) value += ptx::shfl_bfly(value, mask);
  return value;
}

}  // namespace fourstroke::cuda
