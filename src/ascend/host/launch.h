// One launch of the kernels, and the choice of the variant that serves it. C++17: the vendor's compiler reads this.
#pragma once

#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend {

/// Addresses on the device.
struct DeviceTensors {
  uint8_t *q, *k, *v, *sequences, *pages, *block_mask, *scales, *out, *out_scales, *lse, *workspace;
};

/// Each is one build target of host/launch.asc. They queue attention and, after split-KV, combine on an aclrtStream.
void launch_float16(const TilingData& tiling, const DeviceTensors& tensors, void* stream);
void launch_bfloat16(const TilingData& tiling, const DeviceTensors& tensors, void* stream);

}  // namespace fourstroke::ascend
