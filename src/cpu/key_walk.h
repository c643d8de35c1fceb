// Which keys a task visits, block by block, and where they are in memory. Pages and top-k indices end here: kernels see
// only lists of rows.
#pragma once

#include <span>

#include "core/visibility.h"
#include "cpu/task.h"

namespace fourstroke::cpu {

/// Keys that follow each other on the token axis of K and V.
struct KeyRun {
  int64_t batch, token, count;
};

/// Keys that are located together: one tile in prefill, one or several in decode. A key's index in it is its "place".
/// The arrays are left uninitialized, since a tiny call would spend much of its time clearing them.
struct KeyBlock {
  int count;
  int run_count;
  /// Ascending, and consecutive unless the problem has indices. The padding lets a vector be loaded from any place.
  int32_t keys[kMaxBlockKv + 16];
  KeyRun run_storage[kMaxBlockKv];

  [[nodiscard]] std::span<const KeyRun> runs() const { return {run_storage, static_cast<std::size_t>(run_count)}; }

  [[nodiscard]] std::span<const int32_t> keys_at(Range places) const {
    return {keys + places.begin, keys + places.end};
  }
  void add_run(Slot slot, int64_t length) { run_storage[run_count++] = {slot.batch, slot.token, length}; }

  /// Calls visit(place, slot) for each key.
  template <class Visit>
  [[gnu::always_inline]] void for_each_slot(const Visit& visit) const {
    int place = 0;
    for (const KeyRun run : runs()) {
      for (int64_t n = 0; n < run.count; ++n) visit(place++, Slot{run.batch, run.token + n});
    }
  }

  /// Writes the address of each key's row of `head` to `rows`.
  void locate(const Heads& tensor, int64_t head, const std::byte** rows) const {
    for (const KeyRun& run : runs()) {
      const std::byte* first = tensor.row(run.batch, run.token, head);
      const int64_t stride = tensor.token_stride;
      // Addresses as numbers: stepping a pointer past the last row would be undefined, and multiplying is slow.
      auto address = reinterpret_cast<std::uintptr_t>(first);
      for (int64_t n = run.count; n > 0; --n, address += stride) *rows++ = std::bit_cast<const std::byte*>(address);
    }
  }
};

/// The sorted indices in a worker's scratch, and whose they are. Each run begins with nobody's.
struct ChosenKeys {
  int64_t sequence = -1, query = 0, kv_head = 0;
  std::span<const int32_t> keys;
};

/// Yields the blocks in which some row of the task may see a key, one block ahead so that it can be prefetched. Blocks
/// end at multiples of the block size from PlannedTask::tile_origin, wherever the task's keys begin. So a row's sums
/// are formed in the same order however the rows are shared among tasks.
class KeyWalk {
 public:
  /// A block spans this many of the task's tiles.
  explicit KeyWalk(const Task& task, int64_t tiles = 1);

  /// Moves on to the next block; false after the last, or if the call is interrupted.
  bool advance();
  [[nodiscard]] const KeyBlock& block() const { return blocks_[current_]; }
  /// Empty when block() is the last. Before the first advance(), the first block.
  [[nodiscard]] const KeyBlock& upcoming() const { return blocks_[1 - current_]; }

 private:
  [[nodiscard]] std::span<const int32_t> sort_indices(int64_t kv_head) const;
  void choose_keys();
  void fill(KeyBlock& block);
  Range next_visible();

  const Task& task_;
  int64_t block_kv_;
  Range queries_;
  VisibleKeys visible_;
  Range remaining_;
  const int32_t* chosen_ = nullptr;
  KeyBlock blocks_[2];
  int current_ = 0;
  int64_t steps_ = 0;
};

}  // namespace fourstroke::cpu
