// V1, the online softmax, on a fragment of scores. Scores are kept without their `scale`, which joins log2(e) in the
// multiplication that the exponential needs anyway.
#pragma once

#include "cuda/kernels/fragment.h"

namespace fourstroke::cuda {

inline constexpr float kLog2E = 1.44269504088896341F;
inline constexpr float kHidden = -INFINITY;

/// What to subtract from a row's scores: their maximum, or 0 while all are hidden, since -inf less -inf is NaN.
FOURSTROKE_DEVICE float reference_of(float row_max) { return row_max == kHidden ? 0 : row_max; }

/// exp(scale * (score - reference))
FOURSTROKE_DEVICE float weight_of(float score, float reference, float scale) {
  return ptx::ex2_approx((score - reference) * (scale * kLog2E));
}

/// The running state of a lane's two rows. Until the end, row_sum counts only the lane's own columns.
struct Softmax {
  float row_max[2] = {kHidden, kHidden};
  float row_sum[2] = {0, 0};

  /// Turns one tile's scores into weights, in place. `correction` is what earlier weights must be multiplied by.
  ///
  /// A weight is 2^(score * factor - offset), which takes one FMA and one exponential. The offset is the reference
  /// times the factor, and its rounding error goes into every weight. Up to kMostOffset that is at most 2^-17. Beside a
  /// score like finfo.min it would overflow the exponential, so such a row first has its reference subtracted.
  template <int kKeys>
  FOURSTROKE_DEVICE void update(Fragment<kKeys>& s, float scale, float (&correction)[2]) {
    constexpr float kMostOffset = 256;
    const float factor = scale * kLog2E;
    float offset[2];
    FOURSTROKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float new_max = row_max[half];
      FOURSTROKE_UNROLL
      for (int n = 0; n < Fragment<kKeys>::kPerRow; n += 2)
        new_max = fmaxf(new_max, fmaxf(s.at(half, n), s.at(half, n + 1)));
      new_max = quad_max(new_max);
      correction[half] = weight_of(row_max[half], reference_of(new_max), scale);
      row_max[half] = new_max;
      row_sum[half] *= correction[half];
      offset[half] = reference_of(new_max) * factor;
    }
    if (ptx::vote_any(fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kMostOffset)) {
      FOURSTROKE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool too_far = fabsf(offset[half]) > kMostOffset;
        const float reference = too_far ? row_max[half] : 0;
        s.change_row(half, [&](float score, int) { return score - reference; });
        if (too_far) offset[half] = 0;
      }
    }
    FOURSTROKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOURSTROKE_UNROLL
      for (int n = 0; n < Fragment<kKeys>::kPerRow; n += 2) {
        s.at(half, n) = ptx::ex2_approx(fmaf(s.at(half, n), factor, -offset[half]));
        s.at(half, n + 1) = ptx::ex2_approx(fmaf(s.at(half, n + 1), factor, -offset[half]));
        row_sum[half] += s.at(half, n) + s.at(half, n + 1);
      }
    }
  }
};

struct RowEnd {
  float factor;  ///< What the row of O is multiplied by.
  float lse;
};

/// Here row_sum is the whole row's. A row without a sink has one of kHidden.
FOURSTROKE_DEVICE RowEnd end_row(float row_max, float row_sum, float scale, float sink) {
  const float reference = reference_of(fmaxf(row_max * scale, sink));
  // Where the maximum is the reference, its share must be exactly 1. The compiler may fuse the multiplication into
  // weight_of's subtraction, which then leaves the product's rounding error in place of 0.
  const float share = row_max * scale == reference ? 1 : weight_of(row_max * scale, reference, 1);
  const float total = row_sum * share + weight_of(sink, reference, 1);
  return {total == 0 ? 0 : share / total, reference + logf(total)};
}

}  // namespace fourstroke::cuda
