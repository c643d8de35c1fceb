// A vector core's strokes: V1, the online softmax, and V2, rescale and accumulate. Each core takes half of the rows.
#pragma once

#include "ascend/kernel/accumulator.h"
#include "ascend/kernel/int8_scales.h"
#include "ascend/kernel/result_writer.h"
#include "ascend/kernel/widener.h"

namespace fourstroke::ascend::kernel {

template <class Traits>
class VectorBlock {
  using Element = typename Traits::Element;

 public:
  __aicore__ VectorBlock(const TilingData& tiling, const KernelArguments& arguments, uint32_t core, uint32_t half_index)
      : tiling_(tiling),
        layout_(tiling.layout),
        workspace_(arguments.workspace),
        core_(core),
        half_(half_index),
        inbox_ring_(layout_.inbox.slots),
        side_ring_(layout_.side_inbox.slots,
                   static_cast<int32_t>(layout_.inbox.slots + layout_.accumulator_inbox.slots)),
        outbox_ring_(layout_.outbox.slots),
        scores_(score_route(tiling, workspace_, core), layout_.inbox, inbox_ring_),
        products_(product_route(tiling, workspace_, core), layout_.inbox, inbox_ring_),
        mask_(tiling, arguments,
              static_cast<int32_t>(layout_.inbox.slots + layout_.accumulator_inbox.slots + layout_.side_inbox.slots)),
        accumulator_(tiling, workspace_, core, outbox_ring_),
        scales_(tiling, workspace_, side_ring_),
        widener_(tiling, arguments, core, side_ring_, outbox_ring_),
        writer_(tiling, arguments, {layout_.outbox, layout_.outbox_lse, layout_.outbox_scales, layout_.scratch},
                outbox_ring_) {}

  /// Only AntiQuant has work here.
  __aicore__ void v0([[maybe_unused]] const Tile& tile) {
    if constexpr (Traits::kWidens) {
      if (tile.keys == 0) return;
      widener_.widen(tile, half_, false);
      if (!tiling_.latent) widener_.widen(tile, half_, true);
      AscendC::CrossCoreSetFlag<Traits::Arch::kSyncMode, PIPE_MTE3>(kWidenedReady);
    }
  }

  /// The cube core waits for both vector cores, so one that holds only padding rows must signal too.
  __aicore__ void v1(const Tile& tile) {
    if (tile.keys == 0) return;
    const uint32_t width = tile.padded_keys();
    const uint32_t rows = rows_of(tile);
    const bool scales = Traits::kScaled && is_real(tile, slice_at(tile, 0));
    if (scales) scales_.begin_v1(tile, {half_ * rows, 0, rows});
    scores_.begin_tile();
    for (Slice slice = slice_at(tile, 0); slice.rows > 0; slice = slice_after(tile, slice)) {
      const bool real = is_real(tile, slice);
      const auto scores = scores_.open(slice, width, real);
      if (real && Traits::kScaled) scales_.scale_scores(scores, tile, slice);
      if (real) online_softmax<Traits::kScaled>(scores, tiling_, mask_, tile, slice);
      const auto weights = local_slot<Element, kOutbound>(layout_.outbox, outbox_ring_.claim());
      if (real) {
        encode_weights(weights, scores, tile, slice);
      } else {
        clear_weights(weights, Traits::kPlanes * slice.rows * width);
      }
      scores_.close();
      outbox_ring_.hand_over();
      for (uint32_t plane = 0; plane < Traits::kPlanes; ++plane)
        send_weights(weights[plane * slice.rows * width], tile, slice, plane);
      outbox_ring_.release();
    }
    if (scales) scales_.end_v1();
    scores_.end_tile();
    AscendC::CrossCoreSetFlag<Traits::Arch::kSyncMode, PIPE_MTE3>(kWeightsReady);
    weight_slot_ = next_slot(weight_slot_, layout_.weights.slots);
  }

  __aicore__ void v2(const Tile& tile) {
    if (tile.keys == 0) return finish_without_keys(tile);
    for (uint32_t plane = 0; plane < Traits::kPlanes; ++plane) {
      products_.begin_tile();
      if (is_real(tile, slice_at(tile, 0))) accumulate(tile, plane);
      products_.end_tile();
    }
  }

  __aicore__ void drain() {
    inbox_ring_.drain();
    side_ring_.drain();
    outbox_ring_.drain();
    mask_.drain();
    accumulator_.drain();
  }

 private:
  __aicore__ uint32_t rows_of(const Tile& tile) const {
    return tiling_.vector_cores == kVectorCores ? tile.padded_rows / kVectorCores : half_ == 0 ? tile.padded_rows : 0;
  }

  __aicore__ Slice slice_at(const Tile& tile, uint32_t local_row) const {
    const uint32_t rows = rows_of(tile);
    return {half_ * rows + local_row, local_row, least(tiling_.slice_rows, rows - local_row)};
  }

  __aicore__ Slice slice_after(const Tile& tile, const Slice& slice) const {
    return slice_at(tile, slice.local_row + slice.rows);
  }

  /// Whether it holds more than padding.
  __aicore__ static bool is_real(const Tile& tile, const Slice& slice) {
    return slice.rows > 0 && slice.row < tile.task.rows;
  }

  __aicore__ LocalTensor<uint8_t> outgoing_scales() const {
    return local_slot<uint8_t, kOutbound>(layout_.outbox_scales, outbox_ring_.slot());
  }

  /// Rounds P to the cube's type. row_sum was taken from the exact weights.
  __aicore__ void encode_weights(const LocalTensor<Element>& weights, const LocalTensor<float>& exact, const Tile& tile,
                                 const Slice& slice) {
    const uint32_t width = tile.padded_keys();
    if constexpr (Traits::kMx) {
      const ScaleOrder by_pairs{2, 2 * slice.rows, slice.rows * width / kMxBlock};
      quantize_to_mx(weights, outgoing_scales(), {exact, exact, slice.rows, width, width}, by_pairs,
                     local_slot<float>(layout_.scratch));
    } else if constexpr (Traits::kScaled) {
      scales_.encode_weights(weights, exact, tile, slice);
    } else {
      AscendC::Cast(weights, exact, AscendC::RoundMode::CAST_RINT, slice.rows * width);
    }
  }

  __aicore__ void clear_weights(const LocalTensor<Element>& weights, uint32_t count) {
    clear_bytes(weights, count * sizeof(Element));
    if constexpr (Traits::kMx) clear_bytes(outgoing_scales(), count / kMxBlock);
  }

  /// In L1 a fractal of scales is 16 rows by one pair, and the fractals of the same rows follow each other.
  __aicore__ void send_scales(const Tile& tile, const Slice& slice) {
    const uint32_t pairs = tile.padded_keys() / kMxPair;
    const auto target = local_slot<uint8_t, AscendC::TPosition::A1>(layout_.weight_scales, weight_slot_);
    for (uint32_t pair = 0; pair < pairs; ++pair) {
      AscendC::DataCopy(target[(slice.row / kFractal * pairs + pair) * kBlockBytes],
                        outgoing_scales()[pair * 2 * slice.rows],
                        row_copy<uint8_t>(slice.rows / kFractal, kBlockBytes, kBlockBytes, pairs * kBlockBytes));
    }
  }

  __aicore__ void send_weights(const LocalTensor<Element>& weights, const Tile& tile, const Slice& slice,
                               uint32_t plane) {
    const uint32_t width = tile.padded_keys();
    if constexpr (Traits::kMx) send_scales(tile, slice);
    if constexpr (Traits::kOnChip) {
      constexpr uint32_t kStrip = kBlockBytes / sizeof(Element);
      // Copying strip by strip turns the rows into the NZ layout.
      const auto target =
          local_slot<Element, AscendC::TPosition::A1>(layout_.weights, weight_slot_)[plane * tile.padded_rows * width];
      for (uint32_t column = 0; column < width; column += kStrip) {
        AscendC::DataCopy(target[column * tile.padded_rows + slice.row * kStrip], weights[column],
                          row_copy<Element>(slice.rows, kStrip, width, kStrip));
      }
    } else {
      const auto target = workspace_slot<Element>(workspace_, layout_.weights, core_, weight_slot_);
      const uint32_t stride = tiling_.score_stride;
      AscendC::DataCopy(target[(plane * tile.padded_rows + slice.row) * stride], weights,
                        row_copy<Element>(slice.rows, width, width, stride));
    }
  }

  __aicore__ void accumulate(const Tile& tile, uint32_t plane) {
    const Addend addend{tile.first && plane == 0, tile.last && plane + 1 == Traits::kPlanes, !tile.first && plane == 0};
    accumulator_.begin(addend);
    for (Slice slice = slice_at(tile, 0); is_real(tile, slice); slice = slice_after(tile, slice)) {
      const auto products = products_.open(slice, tiling_.padded_v_dim);
      const SoftmaxState state = state_of(layout_, tile, slice);
      if constexpr (Traits::kScaled) scales_.scale_products(products, tile, slice, plane);
      const auto o = accumulator_.add(products, state.rescale, addend, slice);
      if (addend.last) {
        if constexpr (Traits::kScaled) scales_.scale_o(o, tile.task, slice);
        add_up_sums(tiling_, state.row_sum, slice.rows);
        finish(tile.task, slice, {o, state.row_max, state.row_sum});
      }
      products_.close();
    }
    accumulator_.end(addend);
  }

  __aicore__ void finish_without_keys(const Tile& tile) {
    for (Slice slice = slice_at(tile, 0); is_real(tile, slice); slice = slice_after(tile, slice)) {
      const SoftmaxState state = state_of(layout_, tile, slice);
      const auto o = accumulator_.lend_zeros(slice);
      start_state(state.row_max, state.row_sum, slice.rows);
      vector_barrier();
      finish(tile.task, slice, {o, state.row_max, state.row_sum});
      accumulator_.give_back();
    }
  }

  __aicore__ void finish(const Task& task, const Slice& slice, const FinishedRows& rows) {
    tiling_.kv_splits == 1 ? writer_.write_output(task, slice, rows) : writer_.write_partial(task, slice, rows);
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  uint64_t workspace_;
  uint32_t core_, half_;
  InboundRing inbox_ring_, side_ring_;
  OutboundRing outbox_ring_;
  Receiver<Traits> scores_, products_;
  Mask mask_;
  Accumulator<typename Traits::Arch> accumulator_;
  Int8Scales<Traits> scales_;
  Widener<Traits> widener_;
  ResultWriter<typename Traits::Arch> writer_;
  uint32_t weight_slot_ = 0;
};

/// Stands in on the cube core.
struct DummyVectorBlock {
  __aicore__ void v0(const Tile& /*tile*/) {}
  __aicore__ void v1(const Tile& /*tile*/) {}
  __aicore__ void v2(const Tile& /*tile*/) {}
  __aicore__ void drain() {}
};

}  // namespace fourstroke::ascend::kernel
