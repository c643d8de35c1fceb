// Runs a backward pass on the CPU.
#pragma once

#include "core/gradients.h"
#include "cpu/isa.h"
#include "plan/backend.h"
#include "plan/cpu/backward_plan.h"

namespace fourstroke::cpu {

struct BackwardTask {
  const Problem& problem;
  const BackwardOperands& operands;
  const BackwardPlan& plan;
  const PlannedBackwardTask& planned;
  Table deltas;  ///< dO . O - d_lse for each row, indexed as the lse.
  std::byte* scratch;
  const MaskSummary* mask_summary;
  Worker* worker;

  [[nodiscard]] float* buffer(int64_t BackwardScratch::*name) const {
    return reinterpret_cast<float*>(scratch + plan.scratch.*name);
  }
};

std::unique_ptr<BackendBackwardPlan> plan_backward(const Isa& isa, const Chip& chip, const Problem& problem,
                                                   const TableForm& d_mask);

}  // namespace fourstroke::cpu
