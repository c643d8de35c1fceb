// The stream of key tiles that one AI core works through, task after task.
#pragma once

#include "ascend/kernel/balance.h"

namespace fourstroke::ascend::kernel {

/// A task without a visible key has one tile of no keys, for which only V2 has work: writing zeros.
struct Tile {
  Task task;
  uint32_t first_key = 0, keys = 0;
  uint32_t skipped = 0;  ///< Its leading keys that come before the valid ones, and are never read.
  uint32_t padded_rows = 0;
  bool first = false, last = false;  ///< Of its task.
  uint32_t state_slot = 0;           ///< Of row_max and row_sum. Advances with each task.
  uint32_t rescale_slot = 0;         ///< Advances with each tile.
  uint32_t widened_slot = 0;         ///< Likewise.

  __aicore__ uint32_t padded_keys() const { return pad(keys, kLanes); }
};

/// What the scalar unit does for each tile besides its calls, counted from the source: the stream and the main loop.
constexpr uint32_t kTileOperations = 60;

/// The cube core and both vector cores each walk the same stream, so they agree on every tile without talking.
template <class Arch>
class TileStream {
 public:
  __aicore__ TileStream(const TilingData& tiling, const KernelArguments& arguments, uint32_t core)
      : tiling_(tiling), arguments_(arguments), dealer_(tiling, arguments.workspace, core) {
    tile_.last = true;
  }

  __aicore__ bool next(Tile& tile) {
    Task& task = tile_.task;
    tile_.first = tile_.last;
    if (tile_.first) {
      do {
        const uint64_t index = dealer_.next();
        if (index >= tiling_.tasks) return false;
        task = read_task<Scalar>(tiling_, arguments_, index);
      } while (task.rows == 0);
      tile_.padded_rows = pad(task.rows, tiling_.row_step);
      upcoming_ = next_live_tile<Scalar>(tiling_, arguments_, task, task.first_tile);
    }
    Scalar::work(kTileOperations);
    KeyRange keys;
    if (upcoming_ < task.end_tile) {
      keys = keys_of_tile(tiling_, task, upcoming_);
      upcoming_ = next_live_tile<Scalar>(tiling_, arguments_, task, upcoming_ + 1);
    }
    tile_.first_key = keys.first;
    tile_.keys = keys.count;
    tile_.skipped = clip(int64_t{task.valid.begin} - keys.first, keys.count);
    tile_.last = upcoming_ == task.end_tile;
    tile = tile_;
    tile_.rescale_slot = next_slot(tile_.rescale_slot, tiling_.layout.rescale.slots);
    tile_.widened_slot = next_slot(tile_.widened_slot, tiling_.layout.widened.slots);
    if (tile_.last) tile_.state_slot = next_slot(tile_.state_slot, tiling_.layout.row_max.slots);
    return true;
  }

 private:
  const TilingData& tiling_;
  const KernelArguments& arguments_;
  Dealer<Arch> dealer_;
  uint32_t upcoming_ = 0;  ///< Looking one live tile ahead tells which is the last.
  Tile tile_;
};

/// Whose slots of the staged scales belong to a task's rows, to its KV head, and to the tile that starts at `key`.
__aicore__ inline uint64_t row_owner(const TilingData& tiling, const Task& task) {
  return task.index / tiling.kv_splits;
}

__aicore__ inline uint64_t head_owner(const TilingData& tiling, const Task& task) {
  return uint64_t{task.batch} * tiling.kv_heads + task.kv_head;
}

__aicore__ inline uint64_t tile_owner(const TilingData& tiling, const Task& task, uint32_t key) {
  const ScaleLayout& scales = tiling.scales;
  const uint64_t first =
      scales.tiles != 0 ? uint64_t{task.batch} * scales.tiles : first_block(task.batch, task.kv_begin, tiling.block_kv);
  Scalar::work(8, 1);
  return task.kv_head * scales.all_tiles + first + key / tiling.block_kv;
}

/// Where V0 leaves a tile's K, and after it V.
template <class T>
__aicore__ inline GlobalTensor<T> widened_tile(const TilingData& tiling, uint64_t workspace, uint32_t core,
                                               const Tile& tile, bool values) {
  return workspace_slot<T>(workspace, tiling.layout.widened, core,
                           tile.widened_slot)[values ? tiling.block_kv * tiling.padded_dim : 0];
}

/// Keys that lie evenly spaced in K and V: as many as are wanted, or the rest of a page.
struct KeyRun {
  uint32_t batch, token, keys;
};

/// A page id outside the pool gives a wrong result, and no stray read.
__aicore__ inline KeyRun key_run_at(const TilingData& tiling, const Array& block_table, const Task& task, uint32_t key,
                                    uint32_t wanted) {
  if (tiling.pool_pages == 0) return {task.batch, task.kv_begin + key, wanted};
  const uint32_t index = key / tiling.kv_tokens, token = key - index * tiling.kv_tokens;
  const int64_t page = Scalar::integer(block_table, task.batch * block_table.batch + index * block_table.column);
  Scalar::work(10, 1);
  return {clip(page, tiling.pool_pages - 1), token, least(wanted, tiling.kv_tokens - token)};
}

/// Rows of a task that lie evenly spaced in Q, in the output and in a mask, so that one strided copy moves them.
struct Run {
  uint32_t head = 0, query = 0, rows = 0;
  bool across_heads = false;

  __aicore__ uint64_t stride(const Array& array) const { return across_heads ? array.head : array.token; }
  /// In a tensor whose tokens are packed as those of Q are.
  __aicore__ uint64_t offset(const Array& array, const Task& task) const {
    return offset_of(array, task.batch, head, task.q_begin + query);
  }
};

/// The tokens of one head; or, when a task has a single token, the heads.
__aicore__ inline Run run_at(const Task& task, uint32_t row, uint32_t end_row) {
  const uint32_t head = row / task.tokens, token = row - head * task.tokens;
  const bool across_heads = task.tokens == 1;
  Scalar::work(10, 1);
  return {task.first_head + head, task.first_token + token,
          least(across_heads ? end_row : task.tokens - token, end_row - row), across_heads};
}

}  // namespace fourstroke::ascend::kernel
