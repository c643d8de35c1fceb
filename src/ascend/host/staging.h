// A run on arrays in host memory: copies them to the device, densely, and the results back.
#pragma once

#include "ascend/host/runtime.h"
#include "core/operands.h"

namespace fourstroke::ascend {

/// Calls visit(batch, token, head, column).
template <class View, class Visit>
void for_each_element(const View& view, const Visit& visit) {
  for (int64_t batch = 0; batch < view.batches; ++batch) {
    for (int64_t token = 0; token < view.tokens; ++token) {
      for (int64_t head = 0; head < view.heads; ++head) {
        for (int64_t column = 0; column < view.width; ++column) visit(batch, token, head, column);
      }
    }
  }
}

/// Dense, with the axes in the caller's order.
struct Results {
  std::vector<uint8_t> out, out_scales, lse;
};

/// The device's copies of the inputs and of the problem's lengths, room for the results, and the workspace.
KernelArguments stage(Allocator& device, const KernelPlan& plan, const Problem& problem, const Operands& operands);

/// Stages, launches and downloads.
Results execute(Runtime& runtime, const KernelPlan& plan, const Problem& problem, const Operands& operands);
/// `operands.out` may be of any float type.
void store(const Results& results, const Problem& problem, const Operands& operands);

}  // namespace fourstroke::ascend
