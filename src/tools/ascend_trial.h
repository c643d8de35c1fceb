// An Ascend plan put to the test: seeded normal inputs, the kernel on the model, and the float64 reference.
#pragma once

#include "ascend/simulation/simulation.h"
#include "tools/ascend_inputs.h"

namespace fourstroke::ascend {

struct Outcome : Tolerance {
  model::Simulation simulation;
  double error = 0, lse_error = 0;

  [[nodiscard]] bool accurate() const { return error <= tolerance && lse_error <= lse_tolerance; }
};

/// The reference takes the values that quantized inputs stand for.
class Trial {
 public:
  /// Refuses a problem that would take many minutes, or gigabytes.
  Trial(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& overrides, uint32_t seed);

  [[nodiscard]] Outcome run(const model::Interceptor& interceptor = {}) const;

  KernelPlan plan;
  model::Kernels kernels;
  bool with_lse = true;

 private:
  Problem problem_;
  SeededInputs inputs_;
  std::vector<double> exact_;
  std::vector<float> exact_lse_;
};

/// The outcome's JSON. Left to itself, it computes values for a problem that takes only seconds with them.
std::string simulate_to_json(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& overrides,
                             std::optional<bool> with_values, bool with_timeline);

}  // namespace fourstroke::ascend
