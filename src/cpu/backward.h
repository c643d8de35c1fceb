// Runs a backward pass on the CPU.
#pragma once

#include "cpu/task.h"
#include "plan/cpu/backward_plan.h"

namespace fourstroke::cpu {

struct BackwardTask {
  const Problem& problem;
  const BackwardOperands& operands;
  const BackwardPlan& plan;
  const BackwardItem& item;
  Table deltas;  ///< dO . O - d_lse for each row, indexed as the lse.
  std::byte* scratch;

  [[nodiscard]] float* buffer(int64_t BackwardScratch::*name) const {
    return reinterpret_cast<float*>(scratch + plan.scratch.*name);
  }
};

void run_backward(const Kernels& kernels, const Problem& problem, const BackwardOperands& operands, Executor& executor);

}  // namespace fourstroke::cpu
