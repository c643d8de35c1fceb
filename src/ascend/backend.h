// The Ascend entries of the kernel table.
#pragma once

#include <vector>

#include "plan/backend.h"

namespace fourstroke::ascend {

/// "ascend-model:" with each chip's name, for which a hazard is an error; then, on Linux, "ascend".
std::vector<Backend> backends();

}  // namespace fourstroke::ascend
