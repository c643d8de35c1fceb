#include "cpu/key_walk.h"

#include <numeric>
#include <utility>

#include "core/interruption.h"
#include "cpu/coverage.h"

namespace fourstroke::cpu {
namespace {

/// Sorts keys below `limit` with the help of `spare`, and returns whichever of the two holds the result.
/// A comparison sort would cost as much as the attention over those keys.
int32_t* radix_sort(int32_t* keys, int32_t* spare, int64_t count, int64_t limit) {
  for (int shift = 0; (limit - 1) >> shift > 0; shift += 8) {
    std::array<int32_t, 256> places{};
    for (int64_t n = 0; n < count; ++n) ++places[keys[n] >> shift & 255];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    for (int64_t n = 0; n < count; ++n) spare[places[keys[n] >> shift & 255]++] = keys[n];
    std::swap(keys, spare);
  }
  return keys;
}

/// In the decode kernel, a key's lane follows from where its tile begins, and the lanes are summed apart. So all tasks
/// of a sequence have to begin with the same key, however its rows were shared among them.
Range queries_to_walk_for(const Task& task) {
  const bool all = task.planned.kernel == Kernel::decode && !task.problem.indices;
  return all ? Range{0, task.sequence.q_len} : queries_of(task.problem, task.planned.rows);
}

}  // namespace

KeyWalk::KeyWalk(const Task& task, int64_t tiles)
    : task_(task),
      block_kv_(tiles * task.planned.block_kv),
      queries_(queries_to_walk_for(task)),
      visible_(seen_by_any(task.problem, task.sequence, queries_)),
      remaining_(task.planned.keys) {
  if (task.problem.indices) choose_keys();
  fill(blocks_[1]);
}

bool KeyWalk::advance() {
  if (upcoming().count == 0 || (steps_++ % 32 == 0 && interrupted())) return false;
  fill(blocks_[current_]);
  current_ = 1 - current_;
  return true;
}

/// The task's one query sees each of its indices once, in ascending order: their order and repeats change nothing.
std::span<const int32_t> KeyWalk::sort_indices(int64_t kv_head) const {
  const Problem& problem = task_.problem;
  auto* keys = task_.buffer<int32_t>(&ScratchLayout::chosen_keys);
  int64_t count = 0;
  for (int64_t n = 0; n < problem.indices_per_query; ++n) {
    const int64_t key =
        task_.tables().indices.index(task_.planned.sequence, task_.sequence.q_begin + queries_.begin, n, kv_head);
    if (visible_.contains(key)) keys[count++] = static_cast<int32_t>(key);
  }
  if (!std::is_sorted(keys, keys + count)) {
    keys = radix_sort(keys, keys + problem.indices_per_query, count, task_.sequence.valid_keys.end);
  }
  return {keys, std::unique(keys, keys + count)};
}

/// A worker sorts a query's indices once for all the splits and heads that it takes in a row.
void KeyWalk::choose_keys() {
  ChosenKeys& chosen = *task_.buffer<ChosenKeys>(&ScratchLayout::last_chosen);
  const int64_t kv_head = task_.tables().indices.strides[3] != 0 ? task_.planned.kv_heads.begin : 0;
  if (chosen.sequence != task_.planned.sequence || chosen.query != queries_.begin || chosen.kv_head != kv_head) {
    chosen = {task_.planned.sequence, queries_.begin, kv_head, sort_indices(kv_head)};
  }
  chosen_ = chosen.keys.data();
  remaining_.end = std::min<int64_t>(remaining_.end, std::ssize(chosen.keys));
}

Range KeyWalk::next_visible() {
  for (;;) {
    remaining_ = visible_.within(remaining_);
    if (remaining_.empty()) return {};
    const int64_t place = (remaining_.begin - task_.planned.tile_origin) % block_kv_;
    const Range keys = visible_.within({remaining_.begin, remaining_.begin - place + block_kv_});
    remaining_.begin = keys.end;
    const Range live = intersect(keys, {0, remaining_.end});
    if (!keys_under_masks(task_, task_.planned.kv_heads, task_.planned.rows, live).live.empty()) return live;
  }
}

void KeyWalk::fill(KeyBlock& block) {
  const Problem& problem = task_.problem;
  const int64_t sequence = task_.planned.sequence;
  block.run_count = 0;
  if (problem.indices) {
    block.count = static_cast<int>(std::min(remaining_.size(), block_kv_));
    for (int n = 0; n < block.count; ++n) {
      block.keys[n] = chosen_[remaining_.begin++];
      block.add_run(task_.key_slot(block.keys[n]), 1);
    }
    return;
  }
  const Range keys = next_visible();
  block.count = static_cast<int>(keys.size());
  if (keys.empty()) return;
  std::iota(block.keys, block.keys + block.count, static_cast<int32_t>(keys.begin));
  if (!problem.block_table) return block.add_run(task_.key_slot(keys.begin), keys.size());
  int64_t page = keys.begin / problem.page_size;
  for (int64_t token = keys.begin % problem.page_size, left = keys.size(); left > 0; token = 0) {
    const int64_t count = std::min(left, problem.page_size - token);
    block.add_run({page_of(problem, task_.tables().block_table, sequence, page++), token}, count);
    left -= count;
  }
}

}  // namespace fourstroke::cpu
