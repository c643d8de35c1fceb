// The kernels of one call, on an aclrtStream. C++17: the vendor's compiler reads this.
#pragma once

#include "plan/ascend/arguments.h"
#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend {

/// Queues attention, with prepare before it and combine after it if they are needed.
void launch_kernels(const TilingData& tiling, const KernelArguments& arguments, void* stream);

}  // namespace fourstroke::ascend
