// Which rows and keys each task covers, and which core takes it. Compiled for both the host and the device.
#pragma once

#include "plan/ascend/tiling_data.h"

#ifdef __host_aicore__
#define FOURSTROKE_HOST_DEVICE __host_aicore__
#else
#define FOURSTROKE_HOST_DEVICE
#endif

namespace fourstroke::ascend {

template <class T>
FOURSTROKE_HOST_DEVICE inline T least(T a, T b) {
  return a < b ? a : b;
}

FOURSTROKE_HOST_DEVICE inline uint32_t pad(uint32_t value, uint32_t step) { return (value + step - 1) / step * step; }

/// How many of `keys` keys, counted from 0, a causal query at `position` sees.
FOURSTROKE_HOST_DEVICE inline uint32_t keys_up_to(int64_t position, uint32_t keys) {
  return position < 0 ? 0 : static_cast<uint32_t>(least<int64_t>(position + 1, keys));
}

/// Row r is token r % tokens of head r / tokens: the heads that share K and V are stacked along M.
struct Task {
  uint64_t index = 0;
  uint32_t batch = 0, kv_head = 0;
  uint32_t first_head = 0, first_token = 0;
  uint32_t tokens = 0, rows = 0;
  uint32_t split = 0;
  uint32_t key_begin = 0, key_end = 0;
  int64_t position = 0;  ///< Of the first token.
};

/// Neighbouring tasks share K and V, which keeps them in L2. Late tokens come first: under a causal mask they take
/// longest.
FOURSTROKE_HOST_DEVICE inline Task rows_of_task(const TilingData& tiling, uint64_t index) {
  Task task;
  task.index = index;
  task.split = index % tiling.kv_splits;
  index /= tiling.kv_splits;
  const uint32_t head_in_group = index % tiling.head_blocks * tiling.heads_per_task;
  index /= tiling.head_blocks;
  task.first_token = (tiling.q_blocks - 1 - index % tiling.q_blocks) * tiling.block_q;
  index /= tiling.q_blocks;
  task.kv_head = index % tiling.kv_heads;
  task.batch = index / tiling.kv_heads;
  task.first_head = task.kv_head * tiling.group + head_in_group;
  task.tokens = least(tiling.block_q, tiling.q_len - task.first_token);
  task.rows = task.tokens * least(tiling.heads_per_task, tiling.group - head_in_group);
  return task;
}

/// Leaves out the tiles that no row sees, so that all four strokes skip them. The splits share the rest evenly.
FOURSTROKE_HOST_DEVICE inline void assign_keys(const TilingData& tiling, bool causal, uint32_t kv_len, int64_t q_offset,
                                               Task& task) {
  task.position = q_offset + task.first_token;
  const uint32_t keys = causal ? keys_up_to(task.position + task.tokens - 1, kv_len) : kv_len;
  const uint64_t tiles = pad(keys, tiling.block_kv) / tiling.block_kv;
  task.key_begin = least<uint64_t>(tiles * task.split / tiling.kv_splits * tiling.block_kv, keys);
  task.key_end = least<uint64_t>(tiles * (task.split + 1) / tiling.kv_splits * tiling.block_kv, keys);
}

/// Zigzag deals every other round backwards, so that the core with the longest task gets the shortest next.
FOURSTROKE_HOST_DEVICE inline uint64_t task_of_round(const TilingData& tiling, uint32_t core, uint64_t round) {
  const bool backwards = tiling.zigzag && (round & 1) != 0;
  return round * tiling.cores + (backwards ? tiling.cores - 1 - core : core);
}

}  // namespace fourstroke::ascend
