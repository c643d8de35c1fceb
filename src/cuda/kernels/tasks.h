// Works out a task from its index. Whatever the tables of lengths hold, the task lies within the tensors.
#pragma once

#include "cuda/kernels/arrays.h"

namespace fourstroke::cuda {

using Keys = KeySpan<int>;

struct Task {
  int sequence = 0;
  int head = 0, kv_head = 0;      ///< `head` is the first of heads_per_task query heads.
  int first_row = 0;              ///< Within the sequence.
  int rows = 0;                   ///< 0: there is nothing to do.
  int q_begin = 0, kv_begin = 0;  ///< Where the sequence starts on a packed token axis; otherwise 0.
  int64_t q_offset = 0;           ///< Query i stands at position i + q_offset.
  Keys keys;                      ///< Valid, seen by some row, and in this split. Tiles start at keys.begin.
  Keys seen_by_all;               ///< A tile within these needs no test of positions.
  int splits = 1;                 ///< With more than one, the task's result is partial.
  bool owned = true;              ///< Packed rows outside every sequence have no keys and no sink.
};

/// Packed tokens fall into batch + 2 segments: the sequences, and what lies before and after them.
FOURSTROKE_DEVICE int segment_begin(const Params& params, int segment) {
  if (segment == 0) return 0;
  if (segment == params.batch + 2) return params.q_tokens;
  return clamped(read_index(params.cu_seqlens_q, segment - 1), 0, params.q_tokens);
}

/// Numbering a segment's blocks from here leaves room for those of all before it, without a prefix sum.
FOURSTROKE_DEVICE int first_block(const Params& params, int segment, int begin) {
  return begin * params.schedule.heads_per_task / params.schedule.block_rows + segment;
}

/// Sets the task's sequence and first row. Returns the sequence's number of queries.
FOURSTROKE_DEVICE int find_packed_rows(const Params& params, int block, Task& task) {
  int segment = 0;
  for (int beyond = params.batch + 2; beyond - segment > 1;) {
    const int middle = (segment + beyond) / 2;
    if (first_block(params, middle, segment_begin(params, middle)) <= block) {
      segment = middle;
    } else {
      beyond = middle;
    }
  }
  task.owned = segment >= 1 && segment <= params.batch;
  task.sequence = task.owned ? segment - 1 : 0;
  task.q_begin = segment_begin(params, segment);
  task.first_row = (block - first_block(params, segment, task.q_begin)) * params.schedule.block_rows;
  return larger(segment_begin(params, segment + 1) - task.q_begin, 0);
}

/// Also sets the task's kv_begin and q_offset.
FOURSTROKE_DEVICE Keys find_valid_keys(const Params& params, int q_len, Task& task) {
  Keys valid{0, params.kv_capacity};
  if (params.cu_seqlens_k.data != nullptr) {
    const bool paged = params.block_table.data != nullptr;
    const int most = paged ? 0x7FFFFFFF : params.kv_tokens;
    const int begin = clamped(read_index(params.cu_seqlens_k, task.sequence), 0, most);
    valid.end = smaller(clamped(read_index(params.cu_seqlens_k, task.sequence + 1), begin, most) - begin, valid.end);
    task.kv_begin = paged ? 0 : begin;
  }
  if (params.kv_lens.data != nullptr) valid.end = clamped(read_index(params.kv_lens, task.sequence), 0, valid.end);
  if (params.kv_starts.data != nullptr)
    valid.begin = clamped(read_index(params.kv_starts, task.sequence), 0, valid.end);
  task.q_offset = params.has_q_offset ? params.q_offset : valid.end - q_len;
  if (params.q_offsets.data != nullptr) {
    task.q_offset = clamped(read_index(params.q_offsets, task.sequence), -0x7FFFFFFF, 0x7FFFFFFF);
  }
  return valid;
}

/// A task walks one span of keys, so the kernels do not take keep_first, which would give it a second.
FOURSTROKE_DEVICE Keys keys_between(const Params& params, int64_t low, int64_t high, Keys keys) {
  return seen_keys(params.position_rule, low, high, keys).near;
}

/// The query, within its sequence, and the head of one of the task's rows.
FOURSTROKE_DEVICE int query_of(const Params& params, const Task& task, int row) {
  return quotient(task.first_row + row, params.heads_per_task);
}
FOURSTROKE_DEVICE int head_of(const Params& params, const Task& task, int row) {
  return task.head + task.first_row + row - query_of(params, task, row) * params.heads_per_task.value;
}

/// Where one of the task's rows lies in q or in out.
FOURSTROKE_DEVICE std::byte* row_of(const Rows& rows, const Params& params, const Task& task, int row) {
  return at(rows, task.sequence, task.q_begin + query_of(params, task, row), head_of(params, task, row));
}

/// The first two indices of a key in K, V and their scales. Without pages, `page` is the batch entry.
struct Place {
  int page, token;
};

FOURSTROKE_DEVICE Place place_of_key(const Params& params, const Task& task, int key) {
  Place place{task.sequence, task.kv_begin + key};
  if (params.block_table.data != nullptr) {
    const int entry = quotient(place.token, params.page_size);
    place.page = clamped(read_index(params.block_table, task.sequence, entry), 0, params.pool_pages - 1);
    place.token -= entry * params.page_size.value;
  }
  return place;
}

FOURSTROKE_DEVICE int tiles_in(Keys keys, int block_keys) {
  return static_cast<int>((static_cast<uint32_t>(keys.end - keys.begin) + block_keys - 1) / block_keys);
}

/// Narrows the task to one split of its keys.
FOURSTROKE_DEVICE void take_split(const Schedule& schedule, int split, Task& task) {
  const int tiles = tiles_in(task.keys, schedule.block_keys);
  task.splits = larger(smaller(tiles / schedule.least_tiles, schedule.kv_splits), 1);
  if (split >= task.splits) task.rows = 0;
  const Keys all = task.keys;
  const auto edge = [&](int index) {
    const int64_t before = index * (tiles / task.splits) + smaller(index, tiles % task.splits);
    return clamped(all.begin + before * schedule.block_keys, all.begin, all.end);
  };
  task.keys = {edge(split), edge(split + 1)};
}

/// The splits of one row block have neighbouring indices.
template <bool kMaySplit = true>
FOURSTROKE_DEVICE Task find_task(const Params& params, int index) {
  const Schedule& schedule = params.schedule;
  const int whole = kMaySplit ? index / schedule.kv_splits : index;
  const int first_set = whole / (schedule.section_sets * schedule.row_blocks) * schedule.section_sets;
  const int head_sets = smaller(schedule.section_sets, schedule.head_sets - first_set);
  const int within = whole - first_set * schedule.row_blocks;
  const int head_set = first_set + within % head_sets;
  const int block = schedule.row_blocks - 1 - within / head_sets;

  Task task;
  const int sequence_sets = quotient(params.heads, params.heads_per_task);
  task.sequence = head_set / sequence_sets;
  task.head = head_set % sequence_sets * schedule.heads_per_task;
  task.kv_head = task.head / params.group;
  task.first_row = block * schedule.block_rows;
  const int q_len = params.cu_seqlens_q.data != nullptr ? find_packed_rows(params, block, task) : params.q_tokens;
  task.rows = larger(smaller(q_len * schedule.heads_per_task - task.first_row, schedule.block_rows), 0);
  if (task.rows == 0) return task;

  const Keys valid = task.owned ? find_valid_keys(params, q_len, task) : Keys{};
  const int64_t first = query_of(params, task, 0) + task.q_offset;
  const int64_t last = query_of(params, task, task.rows - 1) + task.q_offset;
  task.keys = keys_between(params, first, last, valid);
  if (kMaySplit && schedule.kv_splits > 1) take_split(schedule, index % schedule.kv_splits, task);
  task.seen_by_all = keys_between(params, last, first, task.keys);
  return task;
}

}  // namespace fourstroke::cuda
