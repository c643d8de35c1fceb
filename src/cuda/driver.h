// What the CUDA runtime has no call for. The runtime finds these functions, so the library loads without a driver.
#pragma once

#include <cuda.h>

#include "cuda/check.h"

namespace fourstroke::cuda {

struct Driver {
  int version;  ///< 13010 for CUDA 13.1.
  decltype(&cuCtxGetCurrent) ctx_get_current;
  decltype(&cuCtxSetCurrent) ctx_set_current;
  decltype(&cuTensorMapEncodeTiled) tensor_map_encode_tiled;
};

const Driver& driver();

/// Throws an Error that names the call.
void check(const char* call, CUresult status);

}  // namespace fourstroke::cuda
