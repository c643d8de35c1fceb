// The stream of key tiles that one core group works through, task after task.
#pragma once

#include "ascend/kernel/buffers.h"

namespace fourstroke::ascend::kernel {

/// A task without a visible key has one tile of no keys, for which only V2 has work: writing zeros.
struct Tile {
  Task task;
  uint32_t first_key = 0, keys = 0;
  bool first = false, last = false;  ///< Of its task.
  uint32_t state_slot = 0;           ///< Of the running max and sum. Advances with each task: the method's mloop.
  uint32_t rescale_slot = 0;         ///< Advances with each tile: the method's loop.

  __aicore__ uint32_t padded_rows() const { return pad(task.rows, kFractal); }
  __aicore__ uint32_t padded_keys() const { return pad(keys, kLanes); }
};

template <class Traits>
__aicore__ inline Task read_task(const TilingData& tiling, GM_ADDR sequences, uint64_t index) {
  const auto table = global_tensor<int64_t>(sequences);
  Task task = rows_of_task(tiling, index);
  const uint64_t entry = uint64_t{2} * task.batch;
  assign_keys(tiling, Traits::kCausal, table.GetValue(entry), table.GetValue(entry + 1), task);
  return task;
}

/// The cube core and both vector cores each walk the same stream, so they agree on every tile without talking.
template <class Traits>
class TileStream {
 public:
  __aicore__ TileStream(const TilingData& tiling, GM_ADDR sequences, uint32_t core)
      : tiling_(tiling), sequences_(sequences), core_(core) {
    tile_.last = true;
  }

  __aicore__ bool next(Tile& tile) {
    tile_.first = tile_.last;
    if (tile_.first) {
      const uint64_t index = task_of_round(tiling_, core_, round_);
      if (index >= tiling_.tasks) return false;
      ++round_;
      tile_.task = read_task<Traits>(tiling_, sequences_, index);
    }
    tile_.first_key = tile_.first ? tile_.task.key_begin : tile_.first_key + tile_.keys;
    tile_.keys = least(tiling_.block_kv, tile_.task.key_end - tile_.first_key);
    tile_.last = tile_.first_key + tile_.keys == tile_.task.key_end;
    tile = tile_;
    tile_.rescale_slot = next_slot(tile_.rescale_slot, tiling_.layout.rescale.slots);
    if (tile_.last) tile_.state_slot = next_slot(tile_.state_slot, tiling_.layout.row_max.slots);
    return true;
  }

 private:
  const TilingData& tiling_;
  GM_ADDR sequences_;
  uint32_t core_;
  uint64_t round_ = 0;
  Tile tile_;
};

/// Rows of a task that lie evenly spaced in Q and in the output, so that one strided copy moves them.
struct Run {
  uint32_t head = 0, token = 0, rows = 0;
  bool across_heads = false;

  __aicore__ uint64_t stride(const Strides& strides) const { return across_heads ? strides.head : strides.token; }
};

/// The tokens of one head; or, when decoding a single token, the heads.
__aicore__ inline Run run_at(const TilingData& tiling, const Task& task, uint32_t row, uint32_t end_row) {
  Run run;
  run.head = task.first_head + row / task.tokens;
  run.token = task.first_token + row % task.tokens;
  run.across_heads = tiling.q_len == 1;
  run.rows = run.across_heads ? end_row - row : least(task.tokens - row % task.tokens, end_row - row);
  return run;
}

}  // namespace fourstroke::ascend::kernel
