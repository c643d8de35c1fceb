// Gathers the scales of quantized tensors into the order in which the kernel's strokes fetch them.
#pragma once

#include "core/operands.h"
#include "plan/ascend/tables.h"

namespace fourstroke::ascend {

/// The bytes that ScaleLayout describes. Padding, and keys beyond the valid ones, get scales that are never NaN.
std::vector<uint8_t> stage_scales(const KernelPlan& plan, const Problem& problem, const Operands& operands,
                                  const HostTables& tables);

}  // namespace fourstroke::ascend
