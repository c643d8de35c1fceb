// An Ascend plan put to the test: seeded normal inputs, the kernel on the model, and the float64 reference.
#pragma once

#include "ascend/model/simulation.h"

namespace fourstroke::ascend {

struct Outcome {
  model::Simulation simulation;
  double error = 0;      ///< Relative L2.
  double rounding = 0;   ///< The same for the exact result, rounded to the element type.
  double tolerance = 0;  ///< Twice that, unless the output is too small for a ratio to mean anything.
  double lse_error = 0;  ///< The largest, over 1 + |lse|.

  [[nodiscard]] bool accurate() const { return error <= tolerance && lse_error <= 1e-5; }
};

/// Keys beyond the valid ones hold NaN.
class Trial {
 public:
  /// Refuses a problem that would take many minutes, or gigabytes.
  Trial(const Problem& problem, const Chip& chip, const Overrides& overrides, uint32_t seed);

  [[nodiscard]] Outcome run(const model::Interceptor& interceptor = {}) const;

  KernelPlan plan;
  model::Kernels kernels;

 private:
  [[nodiscard]] Operands operands(std::vector<double>& out, std::vector<float>& lse) const;

  Problem problem_;
  std::vector<uint16_t> q_, k_, v_;
  std::vector<double> exact_;
  std::vector<float> exact_lse_;
};

/// The outcome's JSON. Left to itself, it computes values for a problem that takes only seconds with them.
std::string simulate_to_json(const Problem& problem, const Chip& chip, const Overrides& overrides,
                             std::optional<bool> with_values, bool with_timeline);

}  // namespace fourstroke::ascend
