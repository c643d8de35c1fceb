// All that can happen to scores between the products. Each feature is a pass of its own behind a branch that the whole
// block takes alike, so a call pays only for those that it uses.
#pragma once

#include <cfloat>

#include "cuda/kernels/geometry.h"
#include "cuda/kernels/softcap.h"

namespace fourstroke::cuda {

/// One tile's scores, as one thread holds them.
template <class G>
struct TileScores {
  const Params& params;
  const Task& task;
  int tile;
  typename G::S (&s)[G::kFragments];

  /// In the order that docs/api.md fixes.
  FOURSTROKE_DEVICE void adjust() const {
    if (params.kv[0].scales.data != nullptr) multiply_by_scales(0, 1);
    if (!params.plain_scores) {
      scale_and_cap();
      if (params.alibi_slopes.data != nullptr) add_alibi();
      if (params.mask.data != nullptr) apply_mask();
    }
    if (first_key() < task.seen_by_all.begin || task.seen_by_all.end - first_key() < G::kKeys) hide_by_position();
  }

  /// Multiplies each weight by its key's scale of V. A small scale would make P underflow in float16, so all are
  /// divided by `divisor`, the largest so far, and the finished O is multiplied by it. Returns what O needs to be
  /// multiplied by because the divisor has grown.
  FOURSTROKE_DEVICE float apply_v_scales(float& divisor) const {
    float largest = divisor;
    FOURSTROKE_UNROLL
    for (int n = 0; n < G::S::kBlocks; ++n) {
      const Several<float, 2> pair = scales_of(1, n);
      largest = fmaxf(largest, fmaxf(fabsf(pair.at[0]), fabsf(pair.at[1])));
    }
    largest = ptx::redux_max(largest);
    multiply_by_scales(1, 1 / largest);
    const float correction = divisor / largest;
    divisor = largest;
    return correction;
  }

 private:
  static constexpr int kOwnRows = 2 * G::kFragments;

  [[nodiscard]] FOURSTROKE_DEVICE int first_key() const { return task.keys.begin + tile * G::kKeys; }
  /// The thread's first key within the tile. Its others lie `offset` keys after that.
  ///
  /// Only edges and options need this and real_row(). With laneid(), neither is held in a register for the other tiles.
  static FOURSTROKE_DEVICE int own_key() { return G::warp_key() + ptx::laneid() % 4 * 2; }

  /// The thread's row number r, within the task. Rows past the last repeat that one, so they read only what exists.
  [[nodiscard]] FOURSTROKE_DEVICE int real_row(int r) const {
    return smaller(G::warp_row() + 8 * r + static_cast<int>(ptx::laneid() / 4), task.rows - 1);
  }

  /// Sets score = change(score, offset) along the thread's row number r.
  template <class Change>
  FOURSTROKE_DEVICE void change_row(int r, const Change& change) const {
    s[r / 2].change_row(r % 2, change);
  }

  /// The same for an r that is known only at run time. Registers cannot be indexed, so this branches to the row's code.
  template <class Change>
  FOURSTROKE_DEVICE void change_row_in_loop(int r, const Change& change) const {
    FOURSTROKE_UNROLL
    for (int known = 0; known < kOwnRows; ++known) {
      if (known == r) change_row(known, change);
    }
  }

  [[nodiscard]] FOURSTROKE_DEVICE Several<float, 2> scales_of(int side, int block) const {
    return ptx::ld_shared<Several<float, 2>>(G::scales(tile, side) + (own_key() + block * 8) * 4);
  }

  FOURSTROKE_DEVICE void multiply_by_scales(int side, float factor) const {
    FOURSTROKE_UNROLL
    for (int n = 0; n < G::S::kBlocks; ++n) {
      const Several<float, 2> pair = scales_of(side, n);
      FOURSTROKE_UNROLL
      for (int i = 0; i < G::kFragments * 4; ++i) s[i / 4].blocks[n][i % 4] *= pair.at[i % 2] * factor;
    }
  }

  FOURSTROKE_DEVICE void scale_and_cap() const {
    FOURSTROKE_UNROLL
    for (auto& fragment : s) {
      fragment.scale_rows({params.scale, params.scale});
      if (params.softcap != 0) cap_scores(fragment, params.softcap);
    }
  }

  FOURSTROKE_DEVICE void add_alibi() const {
    FOURSTROKE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const int row = real_row(r);
      const float slope = read_float(params.alibi_slopes, task.sequence, head_of(params, task, row));
      const auto distance = static_cast<float>(query_of(params, task, row) + task.q_offset - first_key() - own_key());
      change_row(r,
                 [&](float score, int offset) { return score - slope * fabsf(distance - static_cast<float>(offset)); });
    }
  }

  /// One row at a time, in a real loop: unrolled, all its loads would start at once and need more registers than exist.
  FOURSTROKE_DEVICE void apply_mask() const {
    const DType dtype = params.mask.dtype;
    FOURSTROKE_KEEP_LOOP
    for (int r = 0; r < kOwnRows; ++r) {
      const int row = real_row(r);
      float biases[G::S::kPerRow];
      if (dtype == DType::boolean) {
        read_mask<std::uint8_t>(row, biases, [](std::uint8_t visible) { return visible != 0 ? 0 : kHidden; });
      } else if (dtype == DType::float32) {
        read_mask<float>(row, biases, [](float bias) { return bias; });
      } else {
        read_mask<std::uint16_t>(row, biases, [=](std::uint16_t bits) { return widen_16_bits(bits, dtype); });
      }
      change_row_in_loop(r, [&](float score, int offset) {
        const float bias = biases[offset / 8 * 2 + offset % 2];
        return bias == kHidden ? kHidden : score + bias;
      });
    }
  }

  template <class Element, class Widen>
  FOURSTROKE_DEVICE void read_mask(int row, float (&biases)[G::S::kPerRow], const Widen& widen) const {
    const int64_t stride = params.mask.strides[3];
    const int count = task.keys.end - first_key() - own_key();
    const int query = smaller(query_of(params, task, row), params.max_q_len - 1);
    const std::byte* element =
        at(params.mask, task.sequence, head_of(params, task, row), query) + (int64_t{first_key()} + own_key()) * stride;
    FOURSTROKE_UNROLL
    for (int i = 0; i < G::S::kPerRow; ++i) {
      biases[i] = widen(G::S::offset_of(i) < count ? ptx::ld_global<Element>(element) : Element{});
      element += i % 2 == 0 ? stride : 7 * stride;
    }
  }

  /// In a real loop too: unrolled, the compiler would keep what it can of each row's keys from tile to tile, and spill.
  FOURSTROKE_DEVICE void hide_by_position() const {
    FOURSTROKE_KEEP_LOOP
    for (int r = 0; r < kOwnRows; ++r) {
      const int64_t position = query_of(params, task, real_row(r)) + task.q_offset;
      const Keys seen = keys_between(params, position, position, {first_key(), task.keys.end});
      const int begin = seen.begin - first_key() - own_key();
      const int end = seen.end - first_key() - own_key();
      change_row_in_loop(r, [&](float score, int offset) { return offset >= begin && offset < end ? score : kHidden; });
    }
  }
};

}  // namespace fourstroke::cuda
