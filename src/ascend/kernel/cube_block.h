// The cube core's strokes: C1, S = Q K^T, and C2, P V.
#pragma once

#include "ascend/kernel/matmul.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

template <class Traits>
class CubeBlock {
  using Element = typename Traits::Element;
  using Matrix = NzMatrix<Element>;
  using L1Ring = Ring<HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2>;

 public:
  __aicore__ CubeBlock(const TilingData& tiling, const Arguments& arguments, uint32_t core)
      : tiling_(tiling),
        layout_(tiling.layout),
        arguments_(arguments),
        tables_(arguments),
        core_(core),
        query_ring_(layout_.queries.slots),
        key_value_ring_(layout_.keys_values.slots, static_cast<int32_t>(layout_.queries.slots)),
        matmul_(tiling),
        scores_(score_route(tiling, arguments.workspace, core)),
        products_(product_route(tiling, arguments.workspace, core)) {}

  __aicore__ void c1(const Tile& tile) {
    if (tile.keys == 0) return;
    if (tile.first) load_queries(tile);
    const Matrix keys = load_tile(tile, arguments_.k, tiling_.k, tiling_.head_dim, tiling_.padded_dim);
    key_value_ring_.hand_over();
    matmul_.template multiply<true>(queries(tile), keys, scores_);
    if (!tiling_.latent) key_value_ring_.release(key_value_ring_.slot());
    key_value_ring_.move_on();
    if (tile.last) query_ring_.release();
  }

  /// A latent tile has stayed in L1 since C1. In the NZ layout its leading columns are a matrix of their own.
  __aicore__ void c2(const Tile& tile) {
    if (tile.keys == 0) return;
    const uint32_t slot = tiling_.latent ? latent_slot_ : key_value_ring_.slot();
    if (tiling_.latent) {
      latent_slot_ = next_slot(slot, layout_.keys_values.slots);
    } else {
      load_tile(tile, arguments_.v, tiling_.v, tiling_.v_head_dim, tiling_.padded_v_dim);
      key_value_ring_.move_on();
    }
    const Matrix weights = receive_weights(tile, slot);
    if (!tiling_.latent || !Traits::kOnChip) key_value_ring_.hand_over(slot);
    matmul_.template multiply<false>(weights, keys_or_values(tile, slot, tiling_.padded_v_dim), products_);
    key_value_ring_.release(slot);
  }

  __aicore__ void drain() {
    query_ring_.drain();
    key_value_ring_.drain();
    matmul_.drain();
    scores_.drain();
    products_.drain();
  }

 private:
  __aicore__ Matrix queries(const Tile& tile) const {
    return {local_slot<Element, AscendC::TPosition::A1>(layout_.queries, query_ring_.slot()), tile.padded_rows(),
            tiling_.padded_dim};
  }

  __aicore__ void load_queries(const Tile& tile) {
    query_ring_.claim();
    const Task& task = tile.task;
    const Matrix target = queries(tile);
    for (uint32_t row = 0; row < task.rows;) {
      const Run run = run_at(tiling_, task, row, task.rows);
      const auto source = global_tensor<Element>(arguments_.q)[offset_of(tiling_.q, task.batch, run.head, run.token)];
      load_rows(target, row, run.rows, source, run.stride(tiling_.q), tiling_.head_dim);
      row += run.rows;
    }
    clear_rows_from(target, task.rows);
    query_ring_.hand_over();
  }

  __aicore__ Matrix keys_or_values(const Tile& tile, uint32_t slot, uint32_t columns) const {
    return {local_slot<Element, AscendC::TPosition::B1>(layout_.keys_values, slot), tile.padded_keys(), columns};
  }

  /// K and V take turns in one rotation. Keys beyond the valid ones are never read.
  __aicore__ Matrix load_tile(const Tile& tile, GM_ADDR tensor, const Strides& strides, uint32_t width,
                              uint32_t columns) {
    const Matrix target = keys_or_values(tile, key_value_ring_.claim(), columns);
    for (uint32_t row = 0; row < tile.keys;) {
      const KeyRun run = key_run_at(tiling_, tables_, strides, tile.task, tile.first_key + row, tile.keys - row);
      load_rows(target, row, run.keys, global_tensor<Element>(tensor)[run.offset], strides.token, width);
      row += run.keys;
    }
    clear_rows_from(target, tile.keys);
    return target;
  }

  __aicore__ Matrix receive_weights(const Tile& tile, uint32_t value_slot) {
    const uint32_t slot = weight_slot_;
    weight_slot_ = next_slot(slot, layout_.weights.slots);
    const uint32_t rows = tile.padded_rows();
    const uint32_t keys = tile.padded_keys();
    if constexpr (Traits::kOnChip) {
      await_vector_cores<typename Traits::Arch, PIPE_MTE1>(kWeightsReady);
      return {local_slot<Element, AscendC::TPosition::A1>(layout_.weights, slot), rows, keys};
    } else {
      // P travels with V, under the same events: a pair of pipes has only six ids.
      const Matrix target{local_slot<Element, AscendC::TPosition::A1>(layout_.weights_staging, value_slot),
                          rows, keys};
      await_vector_cores<typename Traits::Arch, PIPE_MTE2>(kWeightsReady);
      const auto source = workspace_slot<Element>(arguments_.workspace, layout_.weights, core_, slot);
      load_rows(target, 0, rows, source, tiling_.score_stride, keys);
      return target;
    }
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  const Arguments& arguments_;
  Tables tables_;
  uint32_t core_;
  L1Ring query_ring_, key_value_ring_;
  Matmul<Traits> matmul_;
  Sender<Traits> scores_, products_;
  uint32_t weight_slot_ = 0, latent_slot_ = 0;
};

/// Stands in on the vector cores, so that one main loop serves both kinds of core and neither holds the other's code.
struct DummyCubeBlock {
  __aicore__ void c1(const Tile& /*tile*/) {}
  __aicore__ void c2(const Tile& /*tile*/) {}
  __aicore__ void drain() {}
};

}  // namespace fourstroke::ascend::kernel
