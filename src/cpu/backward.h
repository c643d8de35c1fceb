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

/// A run may have fewer workers than its plan was made for.
inline int usable_workers(const Plan& plan, const Executor& executor) {
  return plan.workers > 1 ? std::clamp(executor.workers(), 1, plan.workers) : plan.workers;
}

std::unique_ptr<BackendBackwardPlan> plan_backward(const Isa& isa, const Chip& chip, const Problem& problem,
                                                   const TableForm& d_mask);

}  // namespace fourstroke::cpu
