// What an instruction costs, from the chip's description and the bytes that it touches.
#pragma once

#include "ascend/model/storage.h"

namespace fourstroke::ascend::model {

struct Effort {
  double passes = 1;  ///< Of a vector instruction over its operands; for a matrix product, its cycles.
  double starts = 1;  ///< The vector instructions that it is made of.
};

Cost cost_of(const Instruction& instruction, Effort effort);

}  // namespace fourstroke::ascend::model
