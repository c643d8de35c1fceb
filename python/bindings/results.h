// The arrays that a call writes.
#pragma once

#include "arrays.h"
#include "fourstroke/backward.h"

namespace fourstroke::python {

/// `out` if the caller gave one, and new arrays for the rest.
class Results {
 public:
  /// `described` comes from describe_outputs(). With a format, `codes` describes the result as a Quantized.
  Results(Arrays& arrays, nb::handle q, nb::handle out, const Outputs& described, const std::optional<Quantized>& codes,
          bool with_lse);
  Results(Arrays& arrays, nb::handle q, const Operand& queries, int64_t v_head_dim, const Options& options,
          nb::handle out, nb::handle return_lse);

  [[nodiscard]] const Outputs& outputs() const { return outputs_; }
  /// out, or (out, lse).
  [[nodiscard]] nb::object to_python() const;

 private:
  nb::object like_;
  bool given_;
  nb::object out_, lse_;
  Outputs outputs_;
};

/// The result as a Quantized without memory, if the options ask for a format.
std::optional<Quantized> describe_codes(const Operand& q, int64_t v_head_dim, const Options& options);

/// The last axis of the values.
int64_t head_dim_of(const Operand& operand);

/// What the backward pass reads of an earlier call. `d_lse` may be None.
ForwardResults read_forward_results(Arrays& arrays, nb::handle out, nb::handle lse, nb::handle d_out, nb::handle d_lse);

/// New arrays for dq, dk, dv, and the gradients of the mask and the sinks that are given.
class GradientArrays {
 public:
  GradientArrays(Arrays& arrays, nb::handle like, const std::array<Operand, 3>& inputs,
                 const std::optional<Tensor>& mask, const std::optional<Tensor>& sinks);

  [[nodiscard]] const Gradients& gradients() const { return gradients_; }
  /// Five, with None for each that was not asked for.
  [[nodiscard]] nb::tuple to_python() const;

 private:
  nb::object like_;
  nb::list arrays_;
  Gradients gradients_;
};

}  // namespace fourstroke::python
