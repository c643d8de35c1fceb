// The kernel's view of GM: single numbers for the scalar unit, and rows with any stride for the copies.
#pragma once

#include "ascend/kernel/arch.h"

namespace fourstroke::ascend::kernel {

template <class T>
__aicore__ inline __gm__ T* pointer_to(uint64_t address) {
  return reinterpret_cast<__gm__ T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
__aicore__ inline GlobalTensor<T> global_tensor(const Array& array, uint64_t offset = 0) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(pointer_to<T>(array.address));
  return tensor[offset];
}

template <class T>
__aicore__ inline GlobalTensor<T> workspace_slot(uint64_t workspace, const Buffer& buffer, uint64_t owner,
                                                 uint32_t slot = 0) {
  const uint64_t first = (buffer.offset + (owner * buffer.slots + slot) * buffer.slot_bytes) / sizeof(T);
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(pointer_to<T>(workspace), first + buffer.slot_bytes / sizeof(T));
  return tensor[first];
}

/// The Reader of plan/ascend/tasks.h.
struct Scalar {
  __aicore__ static int64_t integer(const Array& array, uint64_t offset) {
    if (array.type == ElementType::bytes) return global_tensor<uint8_t>(array).GetValue(offset);
    if (array.type == ElementType::int32) return global_tensor<int32_t>(array).GetValue(offset);
    return global_tensor<int64_t>(array).GetValue(offset);
  }

  /// The scalar unit cannot cast bfloat16, which is the upper half of a float.
  __aicore__ static float number(const Array& array, uint64_t offset) {
    if (array.type == ElementType::float32) return global_tensor<float>(array).GetValue(offset);
    if (array.type == ElementType::float16) return static_cast<float>(global_tensor<half>(array).GetValue(offset));
    union {
      uint32_t bits;
      float value;
    } both{uint32_t{global_tensor<uint16_t>(array).GetValue(offset)} << 16};
    return both.value;
  }

  /// Counts of the arithmetic in loops that issue few calls. Only the model's estimate takes note of them.
  __aicore__ static void work([[maybe_unused]] uint32_t operations, [[maybe_unused]] uint32_t divisions = 0) {
#ifdef FOURSTROKE_MODEL
    model::charge_scalar_work(operations, divisions);
#endif
  }
};

/// `count` rows of `bytes`. In GM they lie `stride` bytes apart, and in UB `pitch`, which is a multiple of 32.
struct Rows {
  uint32_t count, bytes;
  uint64_t stride;
  uint32_t pitch;

  /// A copy counts the gap between rows in 32 bits, and takes no rows that overlap. Those go one by one.
  [[nodiscard]] __aicore__ AscendC::DataCopyExtParams params(bool to_ub) const {
    const bool together = stride >= bytes && stride - bytes <= 0xFFFFFFFF;
    const auto gap = static_cast<uint32_t>(together ? stride - bytes : 0);
    const uint32_t blocks = (pitch - bytes) / kBlockBytes;
    return {static_cast<uint16_t>(together ? count : 1), bytes, to_ub ? gap : blocks, to_ub ? blocks : gap, 0};
  }
};

/// Each row is filled up to a whole block with anything.
__aicore__ inline void copy_in(const LocalTensor<uint8_t>& target, const GlobalTensor<uint8_t>& source,
                               const Rows& rows) {
  const AscendC::DataCopyExtParams params = rows.params(true);
  for (uint32_t row = 0; row < rows.count; row += params.blockCount) {
    AscendC::DataCopyPad(target[row * rows.pitch], source[row * rows.stride], params,
                         AscendC::DataCopyPadExtParams<uint8_t>());
  }
}

__aicore__ inline void copy_out(const GlobalTensor<uint8_t>& target, const LocalTensor<uint8_t>& source,
                                const Rows& rows) {
  const AscendC::DataCopyExtParams params = rows.params(false);
  for (uint32_t row = 0; row < rows.count; row += params.blockCount)
    AscendC::DataCopyPad(target[row * rows.stride], source[row * rows.pitch], params);
}

}  // namespace fourstroke::ascend::kernel
