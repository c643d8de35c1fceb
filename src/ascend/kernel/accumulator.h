// The arithmetic of V2: O = rescale * O + PV, with O resident in UB or streamed through GM a slice at a time.
#pragma once

#include "ascend/kernel/softmax.h"

namespace fourstroke::ascend::kernel {

/// One product to add to O. A tile has one for each plane of P.
struct Addend {
  bool first, last;  ///< Of its task.
  bool rescales;
};

/// One slot is enough: a core finishes the V2 strokes of a task before it starts those of the next.
template <class Arch>
class Accumulator {
 public:
  __aicore__ Accumulator(const TilingData& tiling, uint64_t workspace, uint32_t core, OutboundRing& outbox_ring)
      : layout_(tiling.layout),
        workspace_(workspace),
        core_(core),
        width_(tiling.padded_v_dim),
        streamed_(layout_.accumulator.memory == Memory::gm),
        inbox_ring_(layout_.accumulator_inbox.slots, static_cast<int32_t>(layout_.inbox.slots)),
        outbox_ring_(outbox_ring) {}

  /// The loads for this addend must not overtake the stores of the one before.
  __aicore__ void begin(const Addend& addend) const {
    if (streamed_ && !addend.first) AscendC::WaitFlag<HardEvent::MTE3_MTE2>(0);
  }

  __aicore__ void end(const Addend& addend) const {
    if (streamed_ && !addend.last) AscendC::SetFlag<HardEvent::MTE3_MTE2>(0);
  }

  /// After the last addend, it returns where O is. The first reads no old O, so nothing needs clearing.
  __aicore__ LocalTensor<float> add(const LocalTensor<float>& products, const LocalTensor<float>& rescale,
                                    const Addend& addend, const Slice& slice) {
    const int32_t count = elements(slice.rows, width_);
    if (Arch::kHasQuickFma && !streamed_ && addend.rescales) {
      scale_rows_and_add(resident(slice), rescale, products, slice.rows, width_);
      if (addend.last) vector_barrier();
      return resident(slice);
    }
    const bool to_gm = streamed_ && !addend.last;
    LocalTensor<float> o = products;
    if (!addend.last) o = to_gm ? local_slot<float, kOutbound>(layout_.outbox, outbox_ring_.claim()) : resident(slice);

    if (!addend.first) {
      const auto old_o = streamed_ ? fetch(slice) : resident(slice);
      if (addend.rescales) scale_rows(old_o, old_o, rescale, slice.rows, width_);
      vector_barrier();
      AscendC::Add(o, old_o, products, count);
      if (streamed_) inbox_ring_.release();
    } else if (!addend.last) {
      copy_floats(o, products, count);
    }
    vector_barrier();

    if (to_gm) {
      outbox_ring_.hand_over();
      AscendC::DataCopy(in_workspace(slice), o, flat_copy<float>(count));
      outbox_ring_.release();
    }
    return o;
  }

  /// The O of a task without a visible key. It is the caller's until give_back().
  __aicore__ LocalTensor<float> lend_zeros(const Slice& slice) {
    const auto o = streamed_ ? local_slot<float>(layout_.accumulator_inbox, inbox_ring_.claim()) : resident(slice);
    if (streamed_) inbox_ring_.hand_over();
    AscendC::Duplicate(o, 0.0F, elements(slice.rows, width_));
    return o;
  }

  __aicore__ void give_back() {
    if (streamed_) inbox_ring_.release();
  }

  __aicore__ void drain() { inbox_ring_.drain(); }

 private:
  __aicore__ LocalTensor<float> resident(const Slice& slice) const {
    return local_slot<float>(layout_.accumulator)[slice.local_row * width_];
  }

  /// Each vector core has a slot of its own. Tasks differ in their rows, so in a shared slot one core's half of a task
  /// could overlap the other core's half of the next.
  __aicore__ GlobalTensor<float> in_workspace(const Slice& slice) const {
    const uint32_t half_index = slice.row == slice.local_row ? 0 : 1;
    return workspace_slot<float>(workspace_, layout_.accumulator, core_, half_index)[slice.local_row * width_];
  }

  __aicore__ LocalTensor<float> fetch(const Slice& slice) {
    const auto target = local_slot<float, kInbound>(layout_.accumulator_inbox, inbox_ring_.claim());
    AscendC::DataCopy(target, in_workspace(slice), flat_copy<float>(slice.rows * width_));
    inbox_ring_.hand_over();
    return target;
  }

  const BufferLayout& layout_;
  uint64_t workspace_;
  uint32_t core_, width_;
  bool streamed_;
  InboundRing inbox_ring_;
  OutboundRing& outbox_ring_;
};

}  // namespace fourstroke::ascend::kernel
