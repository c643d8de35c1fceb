// What the conformance suite runs on, and what it holds each kind of backend to.
#pragma once

#include "support/harness.h"

namespace fourstroke::test {

/// One kernel of one backend.
struct Subject {
  const Backend* backend;
  Overrides overrides{};    ///< Those that choose the kernel.
  bool any_strides = true;  ///< Otherwise it is given only contiguous tensors.
  /// For a backend that takes no host memory: copies the call to its device, and the result back.
  Result (*run_on_device)(const Inputs&, const Overrides&, bool with_lse) = nullptr;

  /// Only there is a NaN harmless in a valid key that a mask hides: matrix units multiply it by a weight of 0.
  /// Also true of a matrix unit, which unlike the others may refuse a problem.
  [[nodiscard]] bool keeps_cpu_promises() const { return on_cpu() || backend->info.name.starts_with("cpu"); }
  [[nodiscard]] bool on_cpu() const { return backend->target.starts_with("cpu") || backend->target == "reference"; }
  /// Without what this subject makes no promise about.
  [[nodiscard]] Storage fitted(Storage storage) const;
  /// Why it does not take the call, or cannot plan it; empty if it does.
  [[nodiscard]] std::string refusal(const Inputs& inputs, Overrides more = {}) const;
  /// With an out_format, the result is dequantized. Without the lse, that stays poisoned.
  [[nodiscard]] Result run(const Inputs& inputs, Overrides more = {}, bool with_lse = true) const;
  /// The two halves of run().
  [[nodiscard]] static Result blank_result(const Inputs& inputs);
  void run_into(Result& result, const Inputs& inputs, Overrides more, bool with_lse) const;
  /// As matches(), with room for what matrix units and an out_format round on purpose.
  [[nodiscard]] testing::AssertionResult conforms(const Result& actual, const Result& expected) const;

  friend std::ostream& operator<<(std::ostream& stream, const Subject& subject);
};

/// The CPU's paths refuse alike, and so do the Ascend chips of one generation, which also share their kernels.
bool stands_for_its_family(const Backend& backend);

/// Both kernels of each CPU path, the bfloat16 kernels, then every other entry of the kernel table that runs on host
/// memory here.
std::vector<Subject> table_subjects();

/// Defined by each program that links the conformance suite.
std::vector<Subject> subjects();

/// The reference's result, without the rounding of any out_format but with its NaNs.
Result exact_values(Inputs inputs);

/// No element is further off than `limit`, and those that are not finite are the same.
testing::AssertionResult each_within(const Array& actual, const Array& expected, double limit);
/// With a limit for each element, in row-major order.
testing::AssertionResult each_within(const Array& actual, const Array& expected, const std::vector<double>& limits);

/// The gap between 1 and the next number.
double last_place(DType dtype);

}  // namespace fourstroke::test
