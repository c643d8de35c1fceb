// The last kernel of split-KV, as in Flash-Decoding: merges the splits' results, each with the weight
// exp(its maximum - the largest maximum).
#pragma once

#include "ascend/kernel/result_writer.h"
#include "ascend/kernel/softmax.h"

namespace fourstroke::ascend::kernel {

template <class Arch>
class CombineBlock {
  static constexpr int32_t kStateCount = kCombineRows * kBlockFloats;

 public:
  __aicore__ CombineBlock(const TilingData& tiling, const KernelArguments& arguments)
      : tiling_(tiling),
        layout_(tiling.layout),
        arguments_(arguments),
        width_(tiling.padded_v_dim),
        inbox_ring_(layout_.combine_inbox.slots),
        outbox_ring_(layout_.combine_outbox.slots),
        writer_(tiling, arguments,
                {layout_.combine_outbox, layout_.combine_outbox_lse, layout_.combine_outbox_scales,
                 layout_.combine_scratch},
                outbox_ring_),
        merged_{local_slot<float>(layout_.combine_out), local_slot<float>(layout_.combine_max),
                local_slot<float>(layout_.combine_sum)} {}

  /// Merges eight rows of the tasks first_task to first_task + kv_splits.
  __aicore__ void merge(uint64_t first_task, uint32_t row) {
    const uint64_t end_task = first_task + tiling_.kv_splits;
    const Task task = read_task<Scalar>(tiling_, arguments_, first_task);
    if (row >= task.rows) return;

    start_state(merged_.row_max, merged_.row_sum, kCombineRows);
    AscendC::Duplicate(merged_.o, 0.0F, elements(kCombineRows, width_));
    vector_barrier();
    for (uint64_t index = first_task; index < end_task; ++index) raise_max(index, row);
    for (uint64_t index = first_task; index < end_task; ++index) add_split(index, row);
    writer_.write_output(task, {row, row, kCombineRows}, merged_);
  }

  __aicore__ void drain() {
    inbox_ring_.drain();
    outbox_ring_.drain();
  }

 private:
  __aicore__ void fetch(const LocalTensor<float>& target, const Buffer& partial, uint64_t index, uint32_t row,
                        uint32_t width) const {
    const auto source = workspace_slot<float>(arguments_.workspace, partial, index)[row * width];
    AscendC::DataCopy(target, source, flat_copy<float>(kCombineRows * width));
  }

  __aicore__ void raise_max(uint64_t index, uint32_t row) {
    const auto split_max = local_slot<float, kInbound>(layout_.combine_inbox_state, inbox_ring_.claim());
    fetch(split_max, layout_.partial_max, index, row, kBlockFloats);
    inbox_ring_.hand_over();
    AscendC::Max(merged_.row_max, merged_.row_max, split_max, kStateCount);
    vector_barrier();
    inbox_ring_.release();
  }

  __aicore__ void add_split(uint64_t index, uint32_t row) {
    const auto weight = local_slot<float, kInbound>(layout_.combine_inbox_state, inbox_ring_.claim());
    const auto split_sum = weight[kStateCount];
    const auto split_o = local_slot<float, kInbound>(layout_.combine_inbox, inbox_ring_.slot());
    fetch(weight, layout_.partial_max, index, row, kBlockFloats);
    fetch(split_sum, layout_.partial_sum, index, row, kBlockFloats);
    fetch(split_o, layout_.partial_out, index, row, width_);
    inbox_ring_.hand_over();
    AscendC::Sub(weight, weight, merged_.row_max, kStateCount);
    vector_barrier();
    AscendC::Exp(weight, weight, kStateCount);
    vector_barrier();
    AscendC::Mul(split_sum, split_sum, weight, kStateCount);
    scale_rows(split_o, split_o, weight, kCombineRows, width_);
    vector_barrier();
    AscendC::Add(merged_.row_sum, merged_.row_sum, split_sum, kStateCount);
    AscendC::Add(merged_.o, merged_.o, split_o, elements(kCombineRows, width_));
    vector_barrier();
    inbox_ring_.release();
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  const KernelArguments& arguments_;
  uint32_t width_;
  InboundRing inbox_ring_;
  OutboundRing outbox_ring_;
  ResultWriter<Arch> writer_;
  FinishedRows merged_;
};

/// Launched with 2 * tiling.cores blocks, after attention() on the same stream. A launch of its own needs no barrier
/// across all cores, which can deadlock when another stream holds some of them.
template <class Arch>
__global__ __vector__ void combine(KernelArguments arguments, TilingData tiling) {
  AscendC::InitSocState();
  const int64_t saturation = Arch::stop_saturating();
  CombineBlock<Arch> block(tiling, arguments);
  const uint32_t slices = pad(tiling.block_q * tiling.heads_per_task, kCombineRows) / kCombineRows;
  const uint64_t all_slices = tiling.tasks / tiling.kv_splits * slices;
  for (uint64_t index = AscendC::GetBlockIdx(); index < all_slices; index += uint64_t{kVectorCores} * tiling.cores) {
    block.merge(index / slices * tiling.kv_splits, index % slices * kCombineRows);
  }
  block.drain();
  PipeBarrier<PIPE_ALL>();
  Arch::restore_saturation(saturation);
}

}  // namespace fourstroke::ascend::kernel
