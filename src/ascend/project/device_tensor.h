// What the exported problem says of each of its tensors.
#pragma once

#include "plan/ascend/arguments.h"

namespace fourstroke::ascend {

struct DeviceTensor {
  Array KernelArguments::*argument;
  const char* name;  ///< Tensors of one name share their memory. That of an input comes from data/NAME.bin.
  uint64_t bytes;
  bool is_input;
  Array form;  ///< All but its address.
};

}  // namespace fourstroke::ascend
