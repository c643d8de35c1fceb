// What a call on a device gets from the framework of its arrays: uploads, a stream and a workspace.
#pragma once

#include "arrays.h"

namespace fourstroke::python {

/// Options that are plain lists become arrays on the device of q.
nb::dict with_lists_uploaded(nb::handle q, const nb::dict& keywords);

/// The stream on which the array's framework now queues work, or null for a tensor in host memory.
void* stream_of(nb::handle array, const Tensor& view);

/// Runs a plan. On a device, the stream and the workspace come from the arrays' framework, which can so capture
/// the call in a graph.
void run_plan(const Plan& plan, Arrays& arrays, nb::handle q, const std::array<Operand, 3>& inputs,
              const Outputs& outputs, Arguments& arguments);

}  // namespace fourstroke::python
