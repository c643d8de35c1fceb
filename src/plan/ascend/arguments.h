// The tensors of one launch, as the kernel finds them in GM. Plain C++17 data, for both the host and the device.
#pragma once

#include <cstdint>

namespace fourstroke::ascend {

/// As far as the kernel has to ask: for masks, sinks, scales and lengths. Anything of 8 bits is `bytes`.
enum class ElementType : uint8_t { bytes, float16, bfloat16, float32, int32, int64 };

/// A pointer may not be a member of a kernel's argument, so the address is a number. Strides count elements. Packed
/// tensors have a batch stride of 0, and in a paged pool that axis counts pages.
struct Array {
  uint64_t address = 0;  ///< 0: there is none.
  ElementType type = ElementType::bytes;
  uint64_t batch = 0, head = 0, token = 0;
  uint64_t column = 1;  ///< Other than 1 only for scales and for the block mask.
};

struct KernelArguments {
  Array q, k, v, q_rope, k_rope;
  Array q_scales, k_scales, v_scales;
  Array mask, block_mask;                                          ///< Their columns are keys, or blocks of keys.
  Array sinks;                                                     ///< Along `head`.
  Array block_table;                                               ///< Along `batch` and `column`.
  Array cu_seqlens_q, cu_seqlens_k, kv_lens, kv_starts, q_offset;  ///< Along `batch`.
  Array out, out_scales, lse;
  uint64_t workspace = 0;
};

}  // namespace fourstroke::ascend
