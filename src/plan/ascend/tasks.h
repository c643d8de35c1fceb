// Which rows and keys each task covers, and which core takes it. Whatever the tables of lengths hold, a task lies
// within the tensors. The kernel runs this, and so does the host to count tiles.
//
// A `Reader` reads GM: its integer(array, offset) gives one element, and its work(operations, divisions) tells the
// model what the scalar unit has just done.
#pragma once

#include "plan/ascend/arguments.h"
#include "plan/ascend/tiling_data.h"

/// Under the vendor's compiler these functions are for the device alone, since they call others that are.
#ifdef __aicore__
#define FOURSTROKE_AICORE __aicore__
#else
#define FOURSTROKE_AICORE
#endif

namespace fourstroke::ascend {

template <class T>
FOURSTROKE_HOST_DEVICE inline T least(T a, T b) {
  return a < b ? a : b;
}

FOURSTROKE_HOST_DEVICE inline uint32_t pad(uint32_t value, uint32_t step) { return (value + step - 1) / step * step; }

/// The nearest of 0 to `end`.
FOURSTROKE_HOST_DEVICE inline uint32_t clip(int64_t value, uint32_t end) {
  return value < 0 ? 0 : static_cast<uint32_t>(least<int64_t>(value, end));
}

FOURSTROKE_HOST_DEVICE inline uint64_t offset_of(const Array& array, uint64_t batch, uint64_t head, uint64_t token) {
  return batch * array.batch + head * array.head + token * array.token;
}

FOURSTROKE_HOST_DEVICE inline uint32_t bytes_of(OutputType type) {
  return type == OutputType::float32 ? 4 : type >= OutputType::mxfp8 ? 1 : 2;
}

FOURSTROKE_HOST_DEVICE inline uint32_t bytes_of(ElementType type) {
  return type == ElementType::bytes ? 1 : type <= ElementType::bfloat16 ? 2 : type == ElementType::int64 ? 8 : 4;
}

/// The keys that a vector core widens at a time. The widest rows leave UB less room for that.
FOURSTROKE_HOST_DEVICE inline uint32_t widened_rows(uint32_t block_kv, uint32_t width) {
  constexpr uint32_t kMaxRepeats = 248;
  return least(least(block_kv / kVectorCores, kMaxRepeats), (width > 576 ? 2048 : 8192) / width);
}

/// Numbering a sequence's blocks from here leaves room for those of all before it, without a prefix sum.
FOURSTROKE_HOST_DEVICE inline uint64_t first_block(uint64_t sequence, uint64_t first_token, uint32_t block_tokens) {
  return (first_token + sequence * (block_tokens - 1)) / block_tokens;
}

/// One entry of the batch. Packed rows before and after all sequences count as two more, which own nothing.
struct Segment {
  uint32_t batch = 0;
  bool owned = true;
  uint32_t q_begin = 0, kv_begin = 0;  ///< Where it starts on a packed token axis.
  uint32_t q_len = 0;
  KeySpan<uint32_t> valid;
  int64_t q_offset = 0;
};

/// Row r is token r % tokens of head r / tokens: the heads that share K and V are stacked along M.
struct Task : Segment {
  uint64_t index = 0;
  uint32_t kv_head = 0, first_head = 0, first_token = 0;
  uint32_t tokens = 0, rows = 0;
  int64_t position = 0;  ///< Of the first token.

  /// The keys that some row sees are those of keep_first, which end at kept_end, and window_begin to key_end. Tiles are
  /// numbered from key 0, but without the gap_tiles that follow the first kept_tiles. The task takes first_tile to
  /// end_tile.
  uint32_t kept_end = 0, window_begin = 0, key_end = 0;
  uint32_t kept_tiles = 0, gap_tiles = 0;
  uint32_t first_tile = 0, end_tile = 0;
};

/// Sets the keys and the offset of a segment that has its batch and its q_len.
template <class Reader>
FOURSTROKE_AICORE inline void read_keys(const TilingData& tiling, const KernelArguments& at, Segment& segment) {
  const uint64_t batch = segment.batch;
  KeySpan<uint32_t>& valid = segment.valid;
  valid = {0, tiling.most_keys};
  if (const Array& offsets = at.cu_seqlens_k; offsets.address != 0) {
    const uint32_t most = tiling.pool_pages != 0 ? 0x7FFFFFFF : tiling.kv_tokens;
    const uint32_t begin = clip(Reader::integer(offsets, batch * offsets.batch), most);
    valid.end = clip(int64_t{clip(Reader::integer(offsets, (batch + 1) * offsets.batch), most)} - begin, valid.end);
    segment.kv_begin = tiling.pool_pages != 0 ? 0 : begin;
  }
  if (at.kv_lens.address != 0) valid.end = clip(Reader::integer(at.kv_lens, batch * at.kv_lens.batch), valid.end);
  if (at.kv_starts.address != 0)
    valid.begin = clip(Reader::integer(at.kv_starts, batch * at.kv_starts.batch), valid.end);
  segment.q_offset = tiling.has_q_offset ? tiling.q_offset : int64_t{valid.end} - segment.q_len;
  if (at.q_offset.address != 0) {
    constexpr int64_t kFurthest = 0x7FFFFFFF;
    const int64_t offset = least(Reader::integer(at.q_offset, batch * at.q_offset.batch), kFurthest);
    segment.q_offset = offset < -kFurthest ? -kFurthest : offset;
  }
}

template <class Reader>
FOURSTROKE_AICORE inline uint32_t segment_begin(const TilingData& tiling, const KernelArguments& at, uint32_t segment) {
  if (segment == 0 || segment == tiling.batch + 2) return segment == 0 ? 0 : tiling.q_tokens;
  return clip(Reader::integer(at.cu_seqlens_q, (segment - 1) * at.cu_seqlens_q.batch), tiling.q_tokens);
}

/// Sets the segment that `block` belongs to, counting the blocks of queries of one KV head. Returns that segment's.
template <class Reader>
FOURSTROKE_AICORE inline KeySpan<uint64_t> find_segment(const TilingData& tiling, const KernelArguments& at,
                                                        uint64_t block, Segment& segment) {
  if (!tiling.packed) {
    const uint64_t blocks = pad(tiling.q_tokens, tiling.block_q) / tiling.block_q;
    segment.batch = block / blocks;
    segment.q_len = tiling.q_tokens;
    return {segment.batch * blocks, (segment.batch + 1) * blocks};
  }
  uint32_t found = 0, beyond = tiling.batch + 2;
  while (beyond - found > 1) {
    const uint32_t middle = (found + beyond) / 2;
    (first_block(middle, segment_begin<Reader>(tiling, at, middle), tiling.block_q) <= block ? found : beyond) = middle;
    Reader::work(10, 1);
  }
  const uint32_t end = segment_begin<Reader>(tiling, at, beyond);
  segment.owned = found >= 1 && found <= tiling.batch;
  segment.batch = segment.owned ? found - 1 : 0;
  segment.q_begin = segment_begin<Reader>(tiling, at, found);
  segment.q_len = clip(int64_t{end} - segment.q_begin, segment.owned ? tiling.most_queries : tiling.q_tokens);
  return {first_block(found, segment.q_begin, tiling.block_q), first_block(beyond, end, tiling.block_q)};
}

/// Leaves out the tiles that no row sees by position, so that all four strokes skip them. Splits share the rest evenly.
FOURSTROKE_HOST_DEVICE inline void assign_keys(const TilingData& tiling, Task& task) {
  const SeenKeys<uint32_t> seen =
      seen_keys<uint32_t>(tiling.position, task.position, task.position + task.tokens - 1, task.valid);
  const KeySpan<uint32_t> kept = seen.kept.empty() ? KeySpan<uint32_t>() : seen.kept;
  // A window that ends within the kept keys adds nothing to them.
  const KeySpan<uint32_t> window = seen.near.empty() || seen.near.end < kept.end ? kept : seen.near;
  task.kept_end = kept.end;
  task.window_begin = window.begin;
  task.key_end = window.end;
  task.kept_tiles = least(pad(task.kept_end, tiling.block_kv), task.window_begin) / tiling.block_kv;
  task.gap_tiles = task.window_begin / tiling.block_kv - task.kept_tiles;
  const uint32_t before_kept = kept.begin / tiling.block_kv;
  const uint64_t tiles = pad(task.key_end, tiling.block_kv) / tiling.block_kv - task.gap_tiles - before_kept;
  const uint64_t split = task.index % tiling.kv_splits;
  task.first_tile = before_kept + tiles * split / tiling.kv_splits;
  task.end_tile = before_kept + tiles * (split + 1) / tiling.kv_splits;
}

/// What read_task() takes of the scalar unit, counted from its source.
constexpr uint32_t kTaskOperations = 100, kTaskDivisions = 14;

/// Neighbouring tasks share K and V, which keeps them in L2. Late tokens come first: under a causal mask they take
/// longest.
template <class Reader>
FOURSTROKE_AICORE inline Task read_task(const TilingData& tiling, const KernelArguments& at, uint64_t index) {
  Reader::work(kTaskOperations, kTaskDivisions);
  Task task;
  task.index = index;
  index /= tiling.kv_splits;
  const uint32_t head_in_group = index % tiling.head_blocks * tiling.heads_per_task;
  index /= tiling.head_blocks;
  const KeySpan<uint64_t> own = find_segment<Reader>(tiling, at, index / tiling.kv_heads, task);
  const uint64_t blocks = own.end - own.begin;
  index -= own.begin * tiling.kv_heads;
  task.first_token = (blocks - 1 - index % blocks) * tiling.block_q;
  if (task.first_token >= task.q_len) return task;
  task.kv_head = index / blocks;
  task.first_head = task.kv_head * tiling.group + head_in_group;
  task.tokens = least(tiling.block_q, task.q_len - task.first_token);
  task.rows = task.tokens * least(tiling.heads_per_task, tiling.group - head_in_group);
  if (task.owned) read_keys<Reader>(tiling, at, task);
  task.position = task.q_offset + task.first_token;
  assign_keys(tiling, task);
  return task;
}

struct KeyRange {
  uint32_t first = 0, count = 0;
};

/// A tile starts at a multiple of block_kv, whatever was skipped: scales are addressed by its keys.
FOURSTROKE_HOST_DEVICE inline KeyRange keys_of_tile(const TilingData& tiling, const Task& task, uint32_t tile) {
  const bool kept = tile < task.kept_tiles;
  const uint32_t first = (kept ? tile : tile + task.gap_tiles) * tiling.block_kv;
  return {first, least(tiling.block_kv, (kept ? task.kept_end : task.key_end) - first)};
}

template <class Reader>
FOURSTROKE_AICORE inline bool any_block_visible(const TilingData& tiling, const Array& mask, const Task& task,
                                                KeyRange keys) {
  const uint32_t heads = mask.head == 0 ? 1 : task.rows / task.tokens;
  const uint32_t first_row = task.first_token / tiling.block_rows;
  const uint32_t last_row = (task.first_token + task.tokens - 1) / tiling.block_rows;
  const uint32_t first_key = keys.first / tiling.block_keys,
                 last_key = (keys.first + keys.count - 1) / tiling.block_keys;
  Reader::work(20, 4);
  for (uint32_t head = task.first_head; head < task.first_head + heads; ++head) {
    for (uint32_t row = first_row; row <= last_row; ++row) {
      for (uint32_t key = first_key; key <= last_key; ++key) {
        if (Reader::integer(mask, offset_of(mask, task.batch, head, row) + key * mask.column) != 0) return true;
      }
    }
  }
  return false;
}

/// The first tile from `tile` on that the block mask does not hide; end_tile if there is none.
template <class Reader>
FOURSTROKE_AICORE inline uint32_t next_live_tile(const TilingData& tiling, const KernelArguments& at, const Task& task,
                                                 uint32_t tile) {
  if (tiling.block_rows == 0) return tile;
  while (tile < task.end_tile &&
         !any_block_visible<Reader>(tiling, at.block_mask, task, keys_of_tile(tiling, task, tile))) {
    ++tile;
  }
  return tile;
}

/// Zigzag deals every other round backwards, so that the core with the longest task gets the shortest next. Dynamic
/// balance deals only the first round.
FOURSTROKE_HOST_DEVICE inline uint64_t task_of_round(const TilingData& tiling, uint32_t core, uint64_t round) {
  const bool backwards = tiling.balance == Balance::zigzag && (round & 1) != 0;
  return round * tiling.cores + (backwards ? tiling.cores - 1 - core : core);
}

/// Whether the prepare kernel has to run first.
FOURSTROKE_HOST_DEVICE inline bool needs_preparing(const TilingData& tiling) {
  return tiling.numbers != Numbers::plain || tiling.balance == Balance::dynamic;
}

}  // namespace fourstroke::ascend
