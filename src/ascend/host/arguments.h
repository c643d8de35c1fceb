// The tensors of a run on the device, as the kernel takes them.
#pragma once

#include "core/operands.h"
#include "plan/ascend/arguments.h"
#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend {

/// Refuses what the kernel's copies cannot follow, such as rows that are not contiguous.
KernelArguments kernel_arguments(const Problem& problem, const TilingData& tiling, const Operands& operands,
                                 void* workspace);

}  // namespace fourstroke::ascend
