// The two halves of merge(), for callers that allocate the result or made the parts themselves.
#pragma once

#include "cpu/task.h"

namespace fourstroke {

struct MergeShapes {
  Shape out, lse;
};

MergeShapes check_merge(std::span<const Tensor> outs, std::span<const Tensor> lses, Layout layout);

void run_merge(const cpu::Merge& merge, Executor& executor);

}  // namespace fourstroke
