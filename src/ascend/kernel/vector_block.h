// A vector core's strokes: V1, the online softmax, and V2, rescale and accumulate. Each core takes half of the rows.
#pragma once

#include "ascend/kernel/accumulator.h"
#include "ascend/kernel/result_writer.h"

namespace fourstroke::ascend::kernel {

template <class Traits>
class VectorBlock {
  using Element = typename Traits::Element;

 public:
  __aicore__ VectorBlock(const TilingData& tiling, const Arguments& arguments, uint32_t core, uint32_t half)
      : tiling_(tiling),
        layout_(tiling.layout),
        workspace_(arguments.workspace),
        core_(core),
        half_(half),
        inbox_ring_(layout_.inbox.slots),
        outbox_ring_(layout_.outbox.slots),
        scores_(score_route(tiling, workspace_, core), layout_.inbox, inbox_ring_),
        products_(product_route(tiling, workspace_, core), layout_.inbox, inbox_ring_),
        mask_(tiling, arguments),
        accumulator_(tiling, workspace_, core, outbox_ring_),
        writer_(tiling, arguments, layout_.outbox, layout_.outbox_lse, outbox_ring_) {}

  /// A core that holds only padding rows still keeps step and signals: the cube core waits for both.
  __aicore__ void v1(const Tile& tile) {
    if (tile.keys == 0) return;
    const uint32_t width = tile.padded_keys();
    scores_.begin_tile();
    for (Chunk chunk = chunk_at(tile, 0); chunk.rows > 0; chunk = chunk_after(tile, chunk)) {
      const bool real = is_real(tile, chunk);
      const auto scores = scores_.open(chunk, width, real);
      if (real) online_softmax(scores, tiling_, mask_, tile, chunk);
      const auto weights = local_slot<Element, kOutbound>(layout_.outbox, outbox_ring_.claim());
      if (real) {
        AscendC::Cast(weights, scores, AscendC::RoundMode::CAST_RINT, chunk.rows * width);
      } else {
        AscendC::Duplicate(weights.template ReinterpretCast<uint16_t>(), uint16_t{0}, elements(chunk.rows, width));
      }
      scores_.close();
      outbox_ring_.hand_over();
      send_weights(weights, tile, chunk);
      outbox_ring_.release();
    }
    scores_.end_tile();
    AscendC::CrossCoreSetFlag<Traits::Arch::kSyncMode, PIPE_MTE3>(kWeightsReady);
    weight_slot_ = next_slot(weight_slot_, layout_.weights.slots);
  }

  __aicore__ void v2(const Tile& tile) {
    if (tile.keys == 0) return write_empty(tile);
    products_.begin_tile();
    if (is_real(tile, chunk_at(tile, 0))) accumulate(tile);
    products_.end_tile();
  }

  __aicore__ void drain() {
    inbox_ring_.drain();
    outbox_ring_.drain();
    accumulator_.drain();
  }

 private:
  __aicore__ Chunk chunk_at(const Tile& tile, uint32_t local_row) const {
    const uint32_t rows = tile.padded_rows() / kVectorCores;
    return {half_ * rows + local_row, local_row, least(tiling_.chunk_rows, rows - local_row)};
  }

  __aicore__ Chunk chunk_after(const Tile& tile, const Chunk& chunk) const {
    return chunk_at(tile, chunk.local_row + chunk.rows);
  }

  /// Whether it holds more than padding.
  __aicore__ static bool is_real(const Tile& tile, const Chunk& chunk) {
    return chunk.rows > 0 && chunk.row < tile.task.rows;
  }

  __aicore__ void send_weights(const LocalTensor<Element>& weights, const Tile& tile, const Chunk& chunk) {
    const uint32_t width = tile.padded_keys();
    if constexpr (Traits::kOnChip) {
      // Copying strip by strip turns the rows into the NZ layout.
      const auto target = local_slot<Element, AscendC::TPosition::A1>(layout_.weights, weight_slot_);
      for (uint32_t column = 0; column < width; column += kFractal) {
        AscendC::DataCopy(target[column * tile.padded_rows() + chunk.row * kFractal], weights[column],
                          row_copy<Element>(chunk.rows, kFractal, width, kFractal));
      }
    } else {
      const auto target = workspace_slot<Element>(workspace_, layout_.weights, core_, weight_slot_);
      const uint32_t stride = tiling_.score_stride;
      AscendC::DataCopy(target[chunk.row * stride], weights, row_copy<Element>(chunk.rows, width, width, stride));
    }
  }

  __aicore__ void accumulate(const Tile& tile) {
    accumulator_.begin_tile(tile);
    for (Chunk chunk = chunk_at(tile, 0); is_real(tile, chunk); chunk = chunk_after(tile, chunk)) {
      const auto products = products_.open(chunk, tiling_.padded_v_dim);
      accumulator_.add(products, tile, chunk);
      if (tile.last) {
        const SoftmaxState state = state_of(layout_, tile, chunk);
        if (tiling_.kv_splits == 1) {
          writer_.write_output(tile.task, chunk, products, state.row_max, state.row_sum);
        } else {
          writer_.write_partial(tile.task, chunk, products, state.row_max, state.row_sum);
        }
      }
      products_.close();
    }
    accumulator_.end_tile(tile);
  }

  __aicore__ void write_empty(const Tile& tile) {
    for (Chunk chunk = chunk_at(tile, 0); is_real(tile, chunk); chunk = chunk_after(tile, chunk)) {
      if (tiling_.kv_splits == 1) {
        writer_.write_empty_output(tile.task, chunk);
      } else {
        writer_.write_empty_partial(tile.task, chunk);
      }
    }
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  GM_ADDR workspace_;
  uint32_t core_, half_;
  InboundRing inbox_ring_;
  OutboundRing outbox_ring_;
  Receiver<Traits> scores_, products_;
  Mask mask_;
  Accumulator accumulator_;
  ResultWriter<Traits> writer_;
  uint32_t weight_slot_ = 0;
};

/// Stands in on the cube core.
struct DummyVectorBlock {
  __aicore__ void v1(const Tile& /*tile*/) {}
  __aicore__ void v2(const Tile& /*tile*/) {}
  __aicore__ void drain() {}
};

}  // namespace fourstroke::ascend::kernel
