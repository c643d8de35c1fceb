// The cube core's strokes: C1, S = Q K^T, and C2, P V.
#pragma once

#include "ascend/kernel/matmul.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

template <class Traits>
class CubeBlock {
  using Element = typename Traits::Element;
  using Matrix = Factor<Element>;
  using L1Ring = Ring<HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2>;

 public:
  __aicore__ CubeBlock(const TilingData& tiling, const KernelArguments& arguments, uint32_t core)
      : tiling_(tiling),
        layout_(tiling.layout),
        arguments_(arguments),
        core_(core),
        query_ring_(layout_.queries.slots),
        key_value_ring_(layout_.keys_values.slots, static_cast<int32_t>(layout_.queries.slots)),
        matmul_(tiling),
        scores_(score_route(tiling, arguments.workspace, core)),
        products_(product_route(tiling, arguments.workspace, core)) {}

  __aicore__ void c1(const Tile& tile) {
    if (tile.keys == 0) return;
    if (tile.first) load_queries(tile);
    if constexpr (Traits::kWidens)
      await_vector_cores<typename Traits::Arch, PIPE_MTE2>(kWidenedReady, tiling_.vector_cores);
    const Matrix keys = load_tile(tile, false);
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
      load_tile(tile, true);
      key_value_ring_.move_on();
    }
    const Matrix weights = receive_weights(tile, slot);
    if (!tiling_.latent || !Traits::kOnChip) key_value_ring_.hand_over(slot);
    for (uint32_t plane = 0; plane < Traits::kPlanes; ++plane)
      matmul_.template multiply<false>(plane_of(weights, plane), keys_or_values(tile, slot, true), products_);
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
  /// Only an MX factor has scales: a tensor without elements would stop the vendor's debugging.
  template <AscendC::TPosition kPosition>
  __aicore__ static Matrix factor(const Buffer& data, const Buffer& scales, uint32_t slot, uint32_t rows,
                                  uint32_t columns, bool sums_over_rows = false) {
    Matrix matrix{{local_slot<Element, kPosition>(data, slot), rows, columns}, {}};
    if constexpr (Traits::kMx) {
      matrix.scales = {local_slot<uint16_t, kPosition>(scales, slot), (sums_over_rows ? rows : columns) / kMxPair,
                       sums_over_rows ? columns : rows};
    }
    return matrix;
  }

  __aicore__ static Matrix plane_of(Matrix weights, uint32_t plane) {
    weights.data = weights.data[plane * weights.rows * weights.columns];
    return weights;
  }

  __aicore__ Matrix queries(const Tile& tile) const {
    return factor<AscendC::TPosition::A1>(layout_.queries, layout_.query_scales, query_ring_.slot(), tile.padded_rows,
                                          tiling_.padded_dim);
  }

  /// `stride` is the length of a row of the staged scales, in pairs.
  __aicore__ void load_scales(const NzMatrix<uint16_t>& target, const Buffer& staged, uint64_t owner, uint32_t stride) {
    load_rows(target, 0, target.rows, workspace_slot<uint16_t>(arguments_.workspace, staged, owner), stride,
              target.columns);
  }

  __aicore__ void load_queries(const Tile& tile) {
    query_ring_.claim();
    const Matrix target = queries(tile);
    load_queries(target.part(0, tiling_.rope_column), tile.task, arguments_.q, tiling_.head_dim);
    if (tiling_.rope_dim != 0) load_queries(rope_part(target), tile.task, arguments_.q_rope, tiling_.rope_dim);
    if constexpr (Traits::kMx) {
      load_scales(target.scales, tiling_.scales.queries, row_owner(tiling_, tile.task), tile.padded_rows);
    }
    query_ring_.hand_over();
  }

  __aicore__ static void load_queries(const NzMatrix<Element>& target, const Task& task, const Array& source,
                                      uint32_t width) {
    for (uint32_t row = 0; row < task.rows;) {
      const Run run = run_at(task, row, task.rows);
      load_rows(target, row, run.rows, global_tensor<Element>(source, run.offset(source, task)), run.stride(source),
                width);
      row += run.rows;
    }
    clear_padding(target, 0, task.rows, width);
  }

  /// Side by side with the other columns in L1, the rope's are just more steps of the same sum.
  __aicore__ NzMatrix<Element> rope_part(const Matrix& matrix) const {
    return matrix.part(tiling_.rope_column, tiling_.padded_dim - tiling_.rope_column);
  }

  __aicore__ Matrix keys_or_values(const Tile& tile, uint32_t slot, bool values) const {
    return factor<AscendC::TPosition::B1>(layout_.keys_values, layout_.key_value_scales, slot, tile.padded_keys(),
                                          values ? tiling_.padded_v_dim : tiling_.padded_dim, values);
  }

  /// K and V take turns in one rotation. Keys outside the valid ones are never read.
  __aicore__ Matrix load_tile(const Tile& tile, bool values) {
    const Matrix target = keys_or_values(tile, key_value_ring_.claim(), values);
    if constexpr (Traits::kWidens) {
      const uint32_t width = values ? tiling_.v_head_dim : tiling_.head_dim;
      const auto source = widened_tile<Element>(tiling_, arguments_.workspace, core_, tile, values);
      load_rows(target, tile.skipped, tile.keys - tile.skipped, source[tile.skipped * target.columns], target.columns,
                width);
      clear_padding(target, tile.skipped, tile.keys, width);
    } else if (values) {
      load_keys(target, tile, arguments_.v, tiling_.v_head_dim);
    } else {
      load_keys(target.part(0, tiling_.rope_column), tile, arguments_.k, tiling_.head_dim);
      if (tiling_.rope_dim != 0) load_keys(rope_part(target), tile, arguments_.k_rope, tiling_.rope_dim);
    }
    if constexpr (Traits::kMx) {
      load_scales(target.scales, values ? tiling_.scales.values : tiling_.scales.keys,
                  tile_owner(tiling_, tile.task, tile.first_key), values ? tiling_.padded_v_dim : tiling_.block_kv);
    }
    return target;
  }

  __aicore__ void load_keys(const NzMatrix<Element>& target, const Tile& tile, const Array& source,
                            uint32_t width) const {
    for (uint32_t row = tile.skipped; row < tile.keys;) {
      const KeyRun run = key_run_at(tiling_, arguments_.block_table, tile.task, tile.first_key + row, tile.keys - row);
      const auto first = global_tensor<Element>(source, offset_of(source, run.batch, tile.task.kv_head, run.token));
      load_rows(target, row, run.keys, first, source.token, width);
      row += run.keys;
    }
    clear_padding(target, tile.skipped, tile.keys, width);
  }

  __aicore__ Matrix receive_weights(const Tile& tile, uint32_t value_slot) {
    const uint32_t slot = weight_slot_;
    weight_slot_ = next_slot(slot, layout_.weights.slots);
    const uint32_t rows = tile.padded_rows;
    const uint32_t keys = tile.padded_keys();
    if constexpr (Traits::kOnChip) {
      await_vector_cores<typename Traits::Arch, PIPE_MTE1>(kWeightsReady, tiling_.vector_cores);
      return factor<AscendC::TPosition::A1>(layout_.weights, layout_.weight_scales, slot, rows, keys);
    } else {
      // Two pipes have only six event ids between them, and Q, K and V may use them all. So P has no ring of its own:
      // it is staged beside its tile of V, and handed over with it.
      const Matrix target =
          factor<AscendC::TPosition::A1>(layout_.weights_staging, layout_.weight_scales, value_slot, rows, keys);
      await_vector_cores<typename Traits::Arch, PIPE_MTE2>(kWeightsReady, tiling_.vector_cores);
      const auto source = workspace_slot<Element>(arguments_.workspace, layout_.weights, core_, slot);
      for (uint32_t plane = 0; plane < Traits::kPlanes; ++plane)
        load_rows(plane_of(target, plane), 0, rows, source[plane * rows * tiling_.score_stride], tiling_.score_stride,
                  keys);
      return target;
    }
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  const KernelArguments& arguments_;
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
