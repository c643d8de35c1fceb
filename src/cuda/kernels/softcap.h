// softcap * tanh(score / softcap), to within a few ulp.
//
// tanh.approx has 11 good bits, which would cost as much accuracy as rounding the result does. An exact tanh needs a
// polynomial near 0, and an exponential and a reciprocal elsewhere. Models keep most scores well below their cap, so a
// warp first looks whether the polynomial will do for all of its own.
#pragma once

#include "cuda/kernels/softmax.h"

namespace fourstroke::cuda {

inline constexpr float kPolynomialReach = 0.625F;

/// tanh(x) / x: a minimax fit, whose error within kPolynomialReach is 1.2e-7.
FOURSTROKE_DEVICE float tanh_over_x(float x) {
  const float square = x * x;
  const float tail = fmaf(fmaf(0.015226732F, square, -0.051971506F), square, 0.13308711F);
  return fmaf(fmaf(tail, square, -0.33332375F), square, 1);
}

/// Near 0, the subtraction would cancel.
FOURSTROKE_DEVICE float tanh_far_from_zero(float x) {
  return copysignf(fmaf(-2, ptx::rcp_approx(1 + ptx::ex2_approx(fabsf(x) * (2 * kLog2E))), 1), x);
}

/// A score gets the same bits on either branch, so it does not depend on its neighbours.
template <int kKeys>
FOURSTROKE_DEVICE void cap_scores(Fragment<kKeys>& s, float softcap) {
  const float inverse = 1 / softcap;
  float largest = 0;
  s.change_all([&](float score) {
    largest = fmaxf(largest, fabsf(score));
    return score;
  });
  if (ptx::vote_any(largest * inverse >= kPolynomialReach)) {
    s.change_all([&](float score) {
      const float x = score * inverse;
      const float near = score * tanh_over_x(x), far = softcap * tanh_far_from_zero(x);
      return fabsf(x) < kPolynomialReach ? near : far;
    });
  } else {
    s.change_all([&](float score) { return score * tanh_over_x(score * inverse); });
  }
}

}  // namespace fourstroke::cuda
