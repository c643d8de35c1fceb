// Problems for the Ascend tests, and what to ask of their outcomes.
#pragma once

#include <gtest/gtest.h>

#include "api/ascend_trial.h"

namespace fourstroke::ascend {

struct Case {
  std::string chip = "950pr";
  int64_t batch = 1, heads = 2, kv_heads = 1, q_len = 24, kv_len = 200, dim = 32, v_dim = 32;
  DType dtype = DType::float16;
  Layout layout = Layout::bshd;
  bool causal = false;
  std::vector<int64_t> kv_lens{};
  std::optional<int64_t> q_offset{};
  std::optional<double> scale{};
  Overrides set{};
  uint32_t seed = 1;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] Problem problem() const;
  [[nodiscard]] const Chip& target() const { return chip_of_target("ascend-" + chip); }
  [[nodiscard]] KernelPlan plan() const { return make_plan(problem(), target(), set); }
  [[nodiscard]] Trial trial() const { return {problem(), target(), set, seed}; }
};

/// A hazard of this kind, in a buffer or flag whose name holds `place`.
testing::AssertionResult found(const Outcome& outcome, model::HazardKind kind, const std::string& place = "");
/// No hazard, and at most twice the error of rounding.
testing::AssertionResult clean(const Outcome& outcome);

}  // namespace fourstroke::ascend
