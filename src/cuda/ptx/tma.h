// The Tensor Memory Accelerator (TMA) of sm_90: one thread has it copy a box of a tensor into shared memory, swizzled.
#pragma once

#include "cuda/driver.h"
#include "cuda/hopper/tensor_view.h"
#include "cuda/ptx/thread.h"

namespace fourstroke::cuda::ptx {

using TensorMap = CUtensorMap;

inline TensorMap tensor_map_encode_tiled(const hopper::TensorView& view) {
  constexpr std::uint32_t kEveryElement[] = {1, 1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = view.box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  TensorMap map;
  check("cuTensorMapEncodeTiled",
        driver().tensor_map_encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data, view.extents.data(),
                                         view.strides.data(), view.box.data(), kEveryElement,
                                         CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  // Bit 85 of a map must be clear for a tensor under 128 KiB. Drivers up to 13.1 may set it where axes overlap, as ours
  // do. CUTLASS has the same remedy.
  if (driver().version <= 13010 && view.bytes() < 128 << 10) map.opaque[1] &= ~(std::uint64_t{1} << (85 - 64));
  return map;
}

/// The map must be a grid constant. The barrier is credited with all the box's bytes, zeros too.
FOURSTROKE_DEVICE void cp_async_bulk_tensor(std::uint32_t to, const TensorMap& map, hopper::Corner at,
                                            std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.origin), "r"(at.batch), "r"(barrier)
      : "memory");
}

/// Brings the box only as far as L2.
FOURSTROKE_DEVICE void cp_async_bulk_prefetch_tensor(const TensorMap& map, hopper::Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.tile [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.origin), "r"(at.batch)
               : "memory");
}

}  // namespace fourstroke::cuda::ptx
