// Which task an AI core takes next.
#pragma once

#include "ascend/kernel/handoff.h"

namespace fourstroke::ascend::kernel {

/// With dynamic balance, the cube core draws each task but its first from a counter that all AI cores share, and tells
/// its vector cores through a word in GM.
template <class Arch>
class Dealer {
 public:
  __aicore__ Dealer(const TilingData& tiling, uint64_t workspace, uint32_t core)
      : tiling_(tiling), tickets_(workspace + tiling.layout.tickets.offset), core_(core) {}

  /// From the first index beyond the tasks on, it stays the same.
  __aicore__ uint64_t next() {
    if (index_ >= tiling_.tasks) return index_;
    index_ = task_of_round(tiling_, core_, round_);
    if constexpr (Arch::kHasAtomics) {
      if (tiling_.balance == Balance::dynamic && round_ > 0) {
        if ASCEND_IS_AIC {
          draw();
        } else {
          receive();
        }
      }
    }
    ++round_;
    return index_;
  }

 private:
  __aicore__ __gm__ uint32_t* own_word() const {
    return pointer_to<uint32_t>(tickets_ + uint64_t{core_ + 1} * tiling_.layout.tickets.slot_bytes);
  }

  /// The scalar unit runs far ahead of its pipes, and would draw all tasks at once. So it first waits until the loads
  /// of the task before are through; the products that are still to come then hide the time that the draw takes.
  __aicore__ void draw() {
    AscendC::SetFlag<HardEvent::MTE2_S>(0);
    AscendC::WaitFlag<HardEvent::MTE2_S>(0);
    const uint32_t ticket = Arch::count_up(pointer_to<uint32_t>(tickets_));
    if (round_ > 1) await_vector_cores<Arch, PIPE_S>(kTaskTaken, tiling_.vector_cores);
    Arch::write_word(own_word(), ticket);
    signal_vector_cores<Arch, PIPE_S>(kTaskReady, tiling_.vector_cores);
    index_ = uint64_t{tiling_.cores} + ticket;
  }

  __aicore__ void receive() {
    AscendC::CrossCoreWaitFlag<Arch::kSyncMode, PIPE_S>(kTaskReady);
    index_ = uint64_t{tiling_.cores} + Arch::read_word(own_word());
    if (index_ < tiling_.tasks) AscendC::CrossCoreSetFlag<Arch::kSyncMode, PIPE_S>(kTaskTaken);
  }

  const TilingData& tiling_;
  uint64_t tickets_;
  uint32_t core_;
  uint64_t round_ = 0, index_ = 0;
};

}  // namespace fourstroke::ascend::kernel
