// The gradients of attention, in linear memory and with the same bits for any number of threads.
#pragma once

#include "fourstroke/attention.h"

namespace fourstroke {

/// What attention() wrote, and the loss's gradients with respect to that, in the same shapes and types.
struct ForwardResults {
  Tensor out, lse;
  Tensor d_out;
  std::optional<Tensor> d_lse{};
};

/// Each has the shape of its input and is overwritten. Those of the mask and the sinks are float32.
struct Gradients {
  MutableTensor q, k, v;
  std::optional<MutableTensor> mask{}, sinks{};
};

/// Takes the options of the forward call, except block_table, indices and out_format.
void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const ForwardResults& forward,
                        const Gradients& gradients, const Options& options = {});

}  // namespace fourstroke
