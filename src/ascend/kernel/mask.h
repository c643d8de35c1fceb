// Adds a boolean or additive mask to the scores, and hides in place those that an edge or a block mask cuts off.
#pragma once

#include "ascend/kernel/rows.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

/// Positions and blocks are taken in strips of 64 keys, in which one bit stands for each.
class Mask {
 public:
  __aicore__ Mask(const TilingData& tiling, const KernelArguments& arguments, int32_t first_event)
      : tiling_(tiling), given_(arguments.mask), blocks_(arguments.block_mask), ring_(inbox().slots, first_event) {
    if (inbox().slots == 0) return;
    // Padding rows and columns are added too, and whatever they hold then must at least have been written.
    for (uint32_t slot = 0; slot < inbox().slots; ++slot)
      clear_bytes(local_slot<uint8_t>(inbox(), slot), inbox().slot_bytes);
    ring_.await_all_work();
  }

  /// Ends with a barrier if it has changed anything.
  __aicore__ void apply(const LocalTensor<float>& scores, const Tile& tile, const Slice& slice) {
    if (inbox().slots != 0) add_given(scores, tile, slice);
    // Both ends of what a row sees grow with its position, so the first and the last token settle a whole strip.
    const Task& task = tile.task;
    const SeenKeys<uint32_t> by_all = seen_between(task, task.position + task.tokens - 1, task.position);
    bool changed = false;
    for (uint32_t column = 0; column < tile.keys; column += kLanes) {
      const KeyRange strip{tile.first_key + column, least(kLanes, tile.keys - column)};
      if (tiling_.block_rows != 0 || lanes_of(strip, by_all) != ~uint64_t{0})
        changed |= hide_in_strip(scores[column], tile, slice, strip);
    }
    if (changed) vector_barrier();
  }

  __aicore__ void drain() { ring_.drain(); }

 private:
  __aicore__ const Buffer& inbox() const { return tiling_.layout.mask_inbox; }

  __aicore__ void add_given(const LocalTensor<float>& scores, const Tile& tile, const Slice& slice) {
    const Task& task = tile.task;
    const uint32_t size = bytes_of(given_.type), pitch = tile.padded_keys() * size;
    const auto fetched = local_slot<uint8_t, kInbound>(inbox(), ring_.claim());
    const uint32_t end_row = least(slice.row + slice.rows, task.rows);
    for (uint32_t row = slice.row; row < end_row;) {
      const Run run = run_at(task, row, end_row);
      const uint64_t first = offset_of(given_, task.batch, run.head, run.query) + tile.first_key;
      copy_in(fetched[(row - slice.row) * pitch], global_tensor<uint8_t>(given_, first * size),
              {run.rows, tile.keys * size, run.stride(given_) * size, pitch});
      row += run.rows;
    }
    ring_.hand_over();
    const int32_t count = elements(slice.rows, tile.padded_keys());
    AscendC::Add(scores, scores, as_bias(fetched, count), count);
    vector_barrier();
    ring_.release();
  }

  /// Select is not among the calls that the 910B allows without a TPipe. The logarithm does as well: it turns true
  /// into 0, and false into -infinity. It is taken in float, since a chip may be set to saturate in half.
  __aicore__ LocalTensor<float> as_bias(const LocalTensor<uint8_t>& fetched, int32_t count) const {
    constexpr auto kExact = AscendC::RoundMode::CAST_NONE;
    if (given_.type == ElementType::float32) return fetched.ReinterpretCast<float>();
    const auto bias = local_slot<float>(tiling_.layout.scratch);
    auto halves = fetched.ReinterpretCast<half>();
    if (given_.type == ElementType::bytes) {
      halves = bias[count].ReinterpretCast<half>();
      AscendC::Cast(halves, fetched, kExact, count);
      vector_barrier();
      AscendC::Mins(halves, halves, static_cast<half>(1.0F), count);
      vector_barrier();
    }
    if (given_.type == ElementType::bfloat16) {
      AscendC::Cast(bias, fetched.ReinterpretCast<bfloat16_t>(), kExact, count);
    } else {
      AscendC::Cast(bias, halves, kExact, count);
    }
    vector_barrier();
    if (given_.type != ElementType::bytes) return bias;
    AscendC::Ln(bias, bias, count);
    vector_barrier();
    return bias;
  }

  __aicore__ static uint64_t lanes_below(KeyRange strip, int64_t key) {
    const uint32_t count = clip(key - strip.first, strip.count);
    return count == kLanes ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  }

  __aicore__ static uint64_t lanes_between(KeyRange strip, int64_t begin, int64_t end) {
    Scalar::work(8);
    return lanes_below(strip, end) & ~lanes_below(strip, begin);
  }

  __aicore__ static uint64_t lanes_of(KeyRange strip, const SeenKeys<uint32_t>& seen) {
    const uint64_t near = lanes_between(strip, seen.near.begin, seen.near.end);
    return seen.kept.empty() ? near : near | lanes_between(strip, seen.kept.begin, seen.kept.end);
  }

  __aicore__ SeenKeys<uint32_t> seen_between(const Task& task, int64_t low, int64_t high) const {
    Scalar::work(16, tiling_.position.chunk != 0 ? 2 : 0);
    return seen_keys<uint32_t>(tiling_.position, low, high, task.valid);
  }

  __aicore__ uint64_t by_blocks(KeyRange strip, uint64_t mask_row) const {
    const uint32_t size = tiling_.block_keys, last = (strip.first + strip.count - 1) / size;
    uint64_t seen = 0;
    Scalar::work(4, 2);
    for (uint32_t block = strip.first / size; block <= last; ++block) {
      if (Scalar::integer(blocks_, mask_row + block * blocks_.column) == 0) continue;
      seen |= lanes_between(strip, int64_t{block} * size, (int64_t{block} + 1) * size);
    }
    return seen;
  }

  /// Neighbouring rows that hide the same keys take one instruction. Padding rows go with the last real one.
  __aicore__ bool hide_in_strip(const LocalTensor<float>& scores, const Tile& tile, const Slice& slice,
                                KeyRange strip) const {
    const Task& task = tile.task;
    uint64_t hidden = 0, blocks = ~uint64_t{0}, mask_row = ~uint64_t{0};
    uint32_t since = 0, head = slice.row / task.tokens, token = slice.row - head * task.tokens;
    bool changed = false;
    Scalar::work(6, 1);
    // With a single token and no block mask, the first row stands for all.
    const uint32_t rows = task.tokens == 1 && tiling_.block_rows == 0 ? 1 : least(slice.rows, task.rows - slice.row);
    for (uint32_t row = 0; row < rows; ++row) {
      if (tiling_.block_rows != 0) {
        const uint64_t own =
            offset_of(blocks_, task.batch, task.first_head + head, (task.first_token + token) / tiling_.block_rows);
        Scalar::work(6, 1);
        if (own != mask_row) blocks = by_blocks(strip, own);
        mask_row = own;
      }
      const int64_t position = task.position + token;
      const uint64_t own_hidden = ~(blocks & lanes_of(strip, seen_between(task, position, position)));
      if (++token == task.tokens) token = 0, ++head;
      if (own_hidden == hidden) continue;
      hide(scores, tile, since, row, hidden);
      since = row;
      hidden = own_hidden;
      changed = true;
    }
    hide(scores, tile, since, slice.rows, hidden);
    return changed;
  }

  __aicore__ static void hide(const LocalTensor<float>& scores, const Tile& tile, uint32_t row, uint32_t end_row,
                              uint64_t hidden) {
    if (hidden == 0) return;
    const uint32_t width = tile.padded_keys();
    uint64_t lanes[2] = {hidden, 0};
    AscendC::Duplicate(scores[row * width], kHidden, lanes, end_row - row, 1, width / kBlockFloats);
  }

  const TilingData& tiling_;
  const Array &given_, &blocks_;
  InboundRing ring_;
};

}  // namespace fourstroke::ascend::kernel
