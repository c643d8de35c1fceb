// The scales of int8 tensors, applied by the vector cores outside the cube's sums.
#pragma once

#include "ascend/kernel/softmax.h"

namespace fourstroke::ascend::kernel {

/// Those of Q and K go onto S. V's differ from key to key, so they go onto P, whose rows are then stretched to 127;
/// V2 undoes the stretch. Scales along V's width go onto the finished rows.
///
/// One weight of a real model's row is often hundreds of times the others, which would all round to 0 in int8. So P has
/// a second plane for what the first has left, and C2 multiplies both.
template <class Traits>
class Int8Scales {
 public:
  __aicore__ Int8Scales(const TilingData& tiling, uint64_t workspace, InboundRing& ring)
      : tiling_(tiling), layout_(tiling.layout), workspace_(workspace), ring_(ring) {}

  /// `all` is this core's part of the tile.
  __aicore__ void begin_v1(const Tile& tile, const Slice& all) {
    ring_.claim();
    const uint64_t owner = tile_owner(tiling_, tile.task, tile.first_key);
    const uint32_t of_rows = 2 * tiling_.block_kv, one_a_row = of_rows + all.rows * kBlockFloats;
    fetch(0, tiling_.scales.keys, owner, 0, tile.padded_keys());
    fetch(tiling_.block_kv, tiling_.scales.values, owner, 0, tile.padded_keys());
    if constexpr (Traits::kIntegers)
      fetch(one_a_row, tiling_.scales.queries, row_owner(tiling_, tile.task), all.row, all.rows);
    ring_.hand_over();
    if constexpr (Traits::kIntegers) spread(inbox()[of_rows], inbox()[one_a_row], all.rows);
  }

  __aicore__ void end_v1() { ring_.release(); }

  /// The staged scales of K include the softmax scale.
  __aicore__ void scale_scores(const LocalTensor<float>& scores, const Tile& tile, const Slice& slice) const {
    if constexpr (Traits::kIntegers) {
      to_float(scores, slice.rows * tile.padded_keys());
      scale_rows(scores, scores, inbox()[2 * tiling_.block_kv + slice.local_row * kBlockFloats], slice.rows,
                 tile.padded_keys());
      vector_barrier();
    }
    scale_columns(scores, inbox(), slice.rows, tile.padded_keys());
  }

  __aicore__ void encode_weights(const LocalTensor<typename Traits::Element>& codes, const LocalTensor<float>& weights,
                                 const Tile& tile, const Slice& slice) const {
    const uint32_t width = tile.padded_keys();
    const int32_t count = elements(slice.rows, width);
    scale_columns(weights, inbox()[tiling_.block_kv], slice.rows, width);
    vector_barrier();
    int8_steps(steps_of(tile, slice), weights, slice.rows, width, local_slot<float>(layout_.scratch));
    vector_barrier();
    for_rows<RowOperation::divide>(weights, weights, steps_of(tile, slice), slice.rows, width);
    vector_barrier();
    if constexpr (Traits::kIntegers) {
      // No cast goes from float to int8.
      const auto halves = local_slot<half>(layout_.scratch), rounded = halves[count];
      AscendC::Cast(halves, weights, kNearest, count);
      vector_barrier();
      AscendC::Cast(codes, halves, kNearest, count);
      vector_barrier();
      AscendC::Cast(rounded, codes, AscendC::RoundMode::CAST_NONE, count);
      vector_barrier();
      AscendC::Sub(halves, halves, rounded, count);
      vector_barrier();
      AscendC::Muls(halves, halves, static_cast<half>(kFinerBy), count);
      vector_barrier();
      AscendC::Cast(codes[count], halves, kNearest, count);
    } else {
      AscendC::Cast(codes, weights, kNearest, count);
    }
  }

  __aicore__ void scale_products(const LocalTensor<float>& products, const Tile& tile, const Slice& slice,
                                 uint32_t plane) const {
    const auto steps = steps_of(tile, slice);
    if (plane != 0) AscendC::Muls(steps, steps, 1 / kFinerBy, elements(slice.rows, kBlockFloats));
    if constexpr (Traits::kIntegers) to_float(products, slice.rows * tiling_.padded_v_dim);
    scale_rows(products, products, steps, slice.rows, tiling_.padded_v_dim);
    vector_barrier();
  }

  __aicore__ void scale_o(const LocalTensor<float>& o, const Task& task, const Slice& slice) {
    if (tiling_.scales.value_columns.slots == 0) return;
    ring_.claim();
    fetch(0, tiling_.scales.value_columns, head_owner(tiling_, task), 0, tiling_.padded_v_dim);
    ring_.hand_over();
    scale_columns(o, inbox(), slice.rows, tiling_.padded_v_dim);
    vector_barrier();
    ring_.release();
  }

 private:
  static constexpr auto kNearest = AscendC::RoundMode::CAST_RINT;
  static constexpr float kFinerBy = 254;  ///< What the first plane leaves is at most half a step, which becomes 127.

  __aicore__ LocalTensor<float> inbox() const { return local_slot<float, kInbound>(layout_.side_inbox, ring_.slot()); }

  __aicore__ LocalTensor<float> steps_of(const Tile& tile, const Slice& slice) const {
    return local_slot<float>(layout_.weight_steps, tile.rescale_slot)[slice.local_row * kBlockFloats];
  }

  __aicore__ void fetch(uint32_t place, const Buffer& staged, uint64_t owner, uint32_t first, uint32_t count) const {
    AscendC::DataCopy(inbox()[place], workspace_slot<float>(workspace_, staged, owner)[first], flat_copy<float>(count));
  }

  __aicore__ static void to_float(const LocalTensor<float>& sums, uint32_t count) {
    AscendC::Cast(sums, sums.ReinterpretCast<int32_t>(), kNearest, count);
    vector_barrier();
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  uint64_t workspace_;
  InboundRing& ring_;
};

}  // namespace fourstroke::ascend::kernel
