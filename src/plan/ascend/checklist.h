// The method's checklists, computed from a plan.
#pragma once

#include "plan/ascend/limits.h"

namespace fourstroke::ascend {

struct Check {
  const char* id;
  const char* title;
  bool ok;             ///< As far as the plan can show.
  std::string detail;  ///< The evidence.
  /// What only a run can show; empty if the plan settles it.
  const char* needs_run = "";
};

std::vector<Check> run_checklist(const KernelPlan& plan, const std::vector<Limit>& limits);

/// I5 and O16, which speak of quantization.
Check scale_axes(const KernelPlan& plan, const char* id);
Check sub_loop(const KernelPlan& plan);

/// M1 to M6 for a latent V, Q1 to Q5 for quantized tensors, and S1 to S5 for a window or a block mask.
std::vector<Check> variant_checks(const KernelPlan& plan);

/// Such as "C1(j), V1(j), C2(j-2), V2(j-2)".
std::string stroke_order(const Schedule& schedule);

/// One as each core leaves each kernel.
uint64_t planned_barriers(const TilingData& tiling);

}  // namespace fourstroke::ascend
