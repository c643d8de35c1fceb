// Tensors over the planner's buffer layout, and the rotation of slots between two pipes of one core.
#pragma once

#include "ascend/kernel/global.h"

namespace fourstroke::ascend::kernel {

template <class T, AscendC::TPosition kPosition = AscendC::TPosition::VECCALC>
__aicore__ inline LocalTensor<T> local_slot(const Buffer& buffer, uint32_t slot = 0) {
  const uint32_t address = buffer.offset + slot * buffer.slot_bytes;
  return LocalTensor<T>(kPosition, address, buffer.slot_bytes / sizeof(T));
}

/// Positions in UB that copies from and to GM take.
constexpr auto kInbound = AscendC::TPosition::VECIN;
constexpr auto kOutbound = AscendC::TPosition::VECOUT;

/// Counting modulo `slots` without a division.
__aicore__ inline uint32_t next_slot(uint32_t slot, uint32_t slots) { return slot + 1 == slots ? 0 : slot + 1; }

/// Whole blocks from rows `source_stride` elements apart to rows `target_stride` apart.
template <class T>
__aicore__ inline AscendC::DataCopyParams row_copy(uint32_t rows, uint32_t width, uint32_t source_stride,
                                                   uint32_t target_stride) {
  constexpr uint32_t kPerBlock = kBlockBytes / sizeof(T);
  AscendC::DataCopyParams params;
  params.blockCount = rows;
  params.blockLen = width / kPerBlock;
  params.srcStride = (source_stride - width) / kPerBlock;
  params.dstStride = (target_stride - width) / kPerBlock;
  return params;
}

template <class T>
__aicore__ inline AscendC::DataCopyParams flat_copy(uint32_t count) {
  return row_copy<T>(1, count, count, count);
}

/// Slots that one pipe fills and another empties. Each slot has its own event id in both directions. The calls only
/// queue instructions, so the filling pipe runs ahead by as many slots as there are.
template <HardEvent kFilled, HardEvent kEmptied>
class Ring {
 public:
  __aicore__ explicit Ring(uint32_t slots, int32_t first_event = 0) : slots_(slots), first_event_(first_event) {}

  /// Makes the filling pipe wait until the next slot is empty.
  __aicore__ uint32_t claim() {
    if (used_ == slots_) {
      AscendC::WaitFlag<kEmptied>(event(slot_));
    } else {
      ++used_;
    }
    return slot_;
  }

  __aicore__ void hand_over() { hand_over(slot_); }

  __aicore__ void hand_over(uint32_t slot) {
    AscendC::SetFlag<kFilled>(event(slot));
    AscendC::WaitFlag<kFilled>(event(slot));
  }

  __aicore__ void release() {
    release(slot_);
    move_on();
  }

  /// For a slot that stays in use after the ring has moved on.
  __aicore__ void release(uint32_t slot) { AscendC::SetFlag<kEmptied>(event(slot)); }
  __aicore__ void move_on() { slot_ = next_slot(slot_, slots_); }

  /// For slots that the emptying pipe has written before their first use.
  __aicore__ void await_all_work() {
    AscendC::SetFlag<kEmptied>(first_event_);
    AscendC::WaitFlag<kEmptied>(first_event_);
  }

  /// An event left set would release the next kernel early.
  __aicore__ void drain() {
    for (uint32_t slot = 0; slot < used_; ++slot) AscendC::WaitFlag<kEmptied>(event(slot));
  }

  __aicore__ uint32_t slot() const { return slot_; }

 private:
  __aicore__ int32_t event(uint32_t slot) const { return first_event_ + static_cast<int32_t>(slot); }

  uint32_t slots_;
  int32_t first_event_;
  uint32_t slot_ = 0;
  uint32_t used_ = 0;
};

using InboundRing = Ring<HardEvent::MTE2_V, HardEvent::V_MTE2>;
using OutboundRing = Ring<HardEvent::V_MTE3, HardEvent::MTE3_V>;

}  // namespace fourstroke::ascend::kernel
