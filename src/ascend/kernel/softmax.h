// The arithmetic of V1 on one slice of scores: scale, cap, mask, and one step of the online softmax.
#pragma once

#include "ascend/kernel/mask.h"

namespace fourstroke::ascend::kernel {

/// A slice's share of what the softmax carries from tile to tile. With the basic calls, a row's sum is spread over the
/// lanes of its block until add_up_sums().
struct SoftmaxState {
  LocalTensor<float> row_max, row_sum, rescale;
};

__aicore__ inline SoftmaxState state_of(const BufferLayout& layout, const Tile& tile, const Slice& slice) {
  const uint32_t offset = slice.local_row * kBlockFloats;
  return {local_slot<float>(layout.row_max, tile.state_slot)[offset],
          local_slot<float>(layout.row_sum, tile.state_slot)[offset],
          local_slot<float>(layout.rescale, tile.rescale_slot)[offset]};
}

__aicore__ inline void start_state(const LocalTensor<float>& row_max, const LocalTensor<float>& row_sum,
                                   uint32_t rows) {
  AscendC::Duplicate(row_max, kLowest, elements(rows, kBlockFloats));
  AscendC::Duplicate(row_sum, 0.0F, elements(rows, kBlockFloats));
}

__aicore__ inline void add_up_sums(const TilingData& tiling, const LocalTensor<float>& row_sum, uint32_t rows) {
  if (tiling.softmax_by_api) return;
  const auto totals = local_slot<float>(tiling.layout.scratch);
  reduce_blocks<true>(totals, row_sum, rows / kBlockFloats, kAllLanes);
  vector_barrier();
  spread(row_sum, totals, rows);
  vector_barrier();
}

/// tanh(x) = 1 - 2 / (exp(2x) + 1). Its error is that of a number near 1, and the cap multiplies it.
__aicore__ inline void cap_by_exp(const LocalTensor<float>& scores, const LocalTensor<float>& scratch, float scale,
                                  float cap, int32_t count) {
  AscendC::Muls(scores, scores, 2 * scale / cap, count);
  AscendC::Duplicate(scratch, -2 * cap, count);
  vector_barrier();
  AscendC::Exp(scores, scores, count);
  vector_barrier();
  AscendC::Adds(scores, scores, 1.0F, count);
  vector_barrier();
  AscendC::Div(scores, scratch, scores, count);
  vector_barrier();
  AscendC::Adds(scores, scores, cap, count);
}

/// Lambert's tanh(x) = x / (1 + x^2 / (3 + x^2 / (5 + ...))) keeps its relative accuracy however large the cap is.
/// Beyond 9.1, tanh is 1 in float, and up to there these terms are enough.
__aicore__ inline void cap_by_fraction(const LocalTensor<float>& scores, const LocalTensor<float>& scratch, float scale,
                                       float cap, int32_t count) {
  constexpr int32_t kLastTerm = 31;
  const auto squares = scratch, fraction = scratch[count];
  AscendC::Muls(scores, scores, scale, count);
  vector_barrier();
  AscendC::Mins(scores, scores, 9.1F * cap, count);
  vector_barrier();
  AscendC::Maxs(scores, scores, -9.1F * cap, count);
  vector_barrier();
  AscendC::Muls(squares, scores, 1 / cap, count);
  AscendC::Duplicate(fraction, static_cast<float>(kLastTerm), count);
  vector_barrier();
  AscendC::Mul(squares, squares, squares, count);
  for (int32_t term = kLastTerm - 2; term > 0; term -= 2) {
    vector_barrier();
    AscendC::Div(fraction, squares, fraction, count);
    vector_barrier();
    AscendC::Adds(fraction, fraction, static_cast<float>(term), count);
  }
  vector_barrier();
  AscendC::Div(scores, scores, fraction, count);
}

/// The steps are ordered so that the small ones on the state share the barriers of the large ones on the scores.
__aicore__ inline void softmax_by_basic_calls(const LocalTensor<float>& scores, const SoftmaxState& state,
                                              const LocalTensor<float>& scratch, bool first, uint32_t rows,
                                              uint32_t width) {
  const int32_t blocks = elements(rows, kBlockFloats);
  const auto new_max = scratch, rest = scratch[blocks];
  row_maxima(new_max, scores, rows, width, rest);
  vector_barrier();
  AscendC::Max(new_max, new_max, state.row_max, blocks);
  vector_barrier();
  for_rows<RowOperation::subtract>(scores, scores, new_max, rows, width);
  if (!first) AscendC::Sub(state.rescale, state.row_max, new_max, blocks);
  vector_barrier();
  AscendC::Exp(scores, scores, elements(rows, width));
  if (!first) AscendC::Exp(state.rescale, state.rescale, blocks);
  copy_floats(state.row_max, new_max, blocks);
  vector_barrier();
  if (!first) AscendC::Mul(state.row_sum, state.row_sum, state.rescale, blocks);
  const auto sums = new_max;
  uint64_t lanes[2] = {fold_rows<true>(sums, scores, rows, width, rest), 0};
  vector_barrier();
  AscendC::Add(state.row_sum, state.row_sum, sums, lanes, rows / kBlockFloats, AscendC::BinaryRepeatParams());
}

/// Always as an update, which needs less scratch than a start does, and lets a row's maximum start finite.
template <bool kBasicBlock>
__aicore__ inline void softmax_by_api(const LocalTensor<float>& scores, const SoftmaxState& state,
                                      const Buffer& scratch, uint32_t rows, uint32_t width) {
  const AscendC::SoftMaxShapeInfo shape{rows, width, rows, width};
  const auto tiling =
      AscendC::SoftMaxFlashV2TilingFunc(shape, sizeof(float), sizeof(float), scratch.slot_bytes, true, kBasicBlock);
  AscendC::SoftmaxFlashV2<float, true, false, kBasicBlock>(scores, state.row_sum, state.row_max, scores, state.rescale,
                                                           state.row_sum, state.row_max, local_slot<uint8_t>(scratch),
                                                           tiling, shape);
  vector_barrier();
}

/// Turns scores into exp(score - max), in place. They can then be read at once, but the scratch is still in use.
template <bool kAlreadyScaled>
__aicore__ inline void online_softmax(const LocalTensor<float>& scores, const TilingData& tiling, Mask& mask,
                                      const Tile& tile, const Slice& slice) {
  const uint32_t width = tile.padded_keys();
  const int32_t count = elements(slice.rows, width);
  const SoftmaxState state = state_of(tiling.layout, tile, slice);
  const auto scratch = local_slot<float>(tiling.layout.scratch);
  if (tile.first) start_state(state.row_max, state.row_sum, slice.rows);
  if (const float cap = tiling.softcap; cap != 0) {
    const float scale = kAlreadyScaled ? 1 : tiling.scale;
    vector_barrier();
    cap <= kQuickSoftcap ? cap_by_exp(scores, scratch, scale, cap, count)
                         : cap_by_fraction(scores, scratch, scale, cap, count);
  } else if constexpr (!kAlreadyScaled) {
    AscendC::Muls(scores, scores, tiling.scale, count);
  }
  vector_barrier();
  mask.apply(scores, tile, slice);
  if (!tiling.softmax_by_api) return softmax_by_basic_calls(scores, state, scratch, tile.first, slice.rows, width);
  // SoftmaxFlashV2 has a fast path, isBasicBlock, for multiples of 8 rows by 64 keys, which every slice is. But beyond
  // 255 repeats it works on half the rows at a time, and half a slice may not be such a multiple.
  if (slice.rows * width <= 255 * kLanes) {
    softmax_by_api<true>(scores, state, tiling.layout.scratch, slice.rows, width);
  } else {
    softmax_by_api<false>(scores, state, tiling.layout.scratch, slice.rows, width);
  }
}

}  // namespace fourstroke::ascend::kernel
