// Turns a problem and its operands into what the kernels read.
#pragma once

#include "core/operands.h"
#include "cuda/params.h"
#include "plan/backend.h"
#include "plan/cuda/plan.h"

namespace fourstroke::cuda {

Divisor divisor_of(int64_t value);

/// Leaves the workspace unset. Throws on operands that the plan's kernel cannot read.
Params make_params(const Problem& problem, const Plan& plan, const Operands& operands);

/// These throw on what their kernels do not take. Without rows, or without owners, there is nothing to launch.
MergeParams make_merge_params(const Parts& parts);
WriteParams make_write_params(std::span<const PoolWrite> writes, const Table& slots, const Chip& chip);

}  // namespace fourstroke::cuda
