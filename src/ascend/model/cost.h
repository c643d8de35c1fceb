// What an instruction costs, from the chip's description and the bytes that it touches.
#pragma once

#include "ascend/model/storage.h"

namespace fourstroke::ascend::model {

/// `effort` is the cycles of a matrix product, or the passes that a vector instruction makes over its operands.
Cost cost_of(const Chip& chip, const Instruction& instruction, double effort);

}  // namespace fourstroke::ascend::model
