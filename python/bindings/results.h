// The arrays that a call writes, and the stream and workspace of one on a CUDA device.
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

/// Options that are plain lists become arrays on the device of q.
nb::dict with_lists_uploaded(nb::handle q, const nb::dict& keywords);

/// The stream on which the array's framework now queues work, or null for a tensor in host memory.
void* stream_of(nb::handle array, const Tensor& view);

/// Runs a plan. On a CUDA device, the stream and the workspace come from the arrays' framework, which can so capture
/// the call in a graph.
void run_plan(const Plan& plan, Arrays& arrays, nb::handle q, const std::array<Operand, 3>& inputs,
              const Outputs& outputs, Arguments& arguments);

}  // namespace fourstroke::python
