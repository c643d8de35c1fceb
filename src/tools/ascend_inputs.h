// Seeded normal inputs for a problem, and how far a kernel's result on them may be from the exact one.
#pragma once

#include "core/memory.h"
#include "core/operands.h"
#include "plan/ascend/workload.h"

namespace fourstroke::ascend {

/// Keys beyond the valid ones hold NaN.
class SeededInputs {
 public:
  SeededInputs(const Problem& problem, const Workload& workload, const Tables& tables, uint32_t seed);

  /// With dense results of the problem's shapes. `out` is float64.
  [[nodiscard]] Operands operands(const Problem& problem, std::vector<double>& out, std::vector<float>& lse) const;

 private:
  Tables tables_;
  std::vector<Operand> inputs_;  ///< q, k and, unless it is a view of k, v.
  std::vector<fourstroke::Buffer> memory_;
};

/// Errors are relative L2.
struct Tolerance {
  Tolerance() = default;
  Tolerance(const Workload& workload, DType dtype, const std::vector<double>& exact);

  double rounding = 0;   ///< The error of the exact result, rounded to the element type.
  double allowance = 0;  ///< For the values that a quantized kernel rounds on purpose.
  /// Twice the first plus the second, unless the output is too small for a ratio to mean anything.
  double tolerance = 0;
  double lse_tolerance = 1e-5;  ///< For the largest error, over 1 + |lse|.
};

/// The sum of the squares, but never 0.
double squared_norm(const std::vector<double>& values);

}  // namespace fourstroke::ascend
