// The online softmax's state for one row, and how the states of disjoint key sets join.
#pragma once

#include <cmath>

#include "core/numbers.h"

namespace fourstroke {

/// The lse is max + log(sum). It stays in two parts because a float holding -3e38 has no room for log(sum).
struct SoftmaxState {
  float max = -kInfinity;
  float sum = 0;  ///< Of exp(score - max).

  static SoftmaxState from_logit(float logit) { return {logit, logit == -kInfinity ? 0.0F : 1.0F}; }

  [[nodiscard]] bool empty() const { return sum == 0; }
  [[nodiscard]] float lse() const { return empty() ? -kInfinity : max + std::log(sum); }

  /// What this part's weights are multiplied by when they become part of `whole`.
  [[nodiscard]] float rescale_to(const SoftmaxState& whole) const {
    return max == whole.max ? 1 : std::exp(max - whole.max);
  }
};

inline SoftmaxState join(const SoftmaxState& a, const SoftmaxState& b) {
  SoftmaxState whole{std::max(a.max, b.max), 0};
  whole.sum = a.sum * a.rescale_to(whole) + b.sum * b.rescale_to(whole);
  return whole;
}

}  // namespace fourstroke
