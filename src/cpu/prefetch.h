// Asks for the next key block one cache line at a time, from inside the loops that work on this one.
// Spread out like that, memory and arithmetic overlap; a burst of requests would only stall the core.
#pragma once

#include "cpu/key_walk.h"

namespace fourstroke::cpu {

inline constexpr int64_t kLineBytes = 64;

/// Addresses from `begin`, `step` apart. The list's closing stretch has a step of 0, and so never ends.
struct Stretch {
  std::uintptr_t begin, end, step;
};

/// Small enough for a hot loop to copy into registers.
class PrefetchCursor {
 public:
  explicit PrefetchCursor(const Stretch* list) : current_(*list), next_(list + 1) {}

  [[gnu::always_inline]] void fetch(int64_t lines) {
    for (int64_t n = 0; n < lines; ++n) {
      __builtin_prefetch(reinterpret_cast<const void*>(current_.begin), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      current_.begin += current_.step;
      if (current_.begin >= current_.end) current_ = *next_++;
    }
  }

  void finish() {
    while (current_.step != 0) fetch(1);
  }

 private:
  Stretch current_;
  const Stretch* next_;
};

class PrefetchList {
 public:
  PrefetchList(const Task& task, const KeyBlock& block) {
    add(block, task.operands.k, task.item.kv_heads);
    if (!is_view_of(task.operands.v, task.operands.k)) add(block, task.operands.v, task.item.kv_heads);
    const auto self = reinterpret_cast<std::uintptr_t>(this);
    stretches_[count_] = {self, self + 1, 0};
  }

  [[nodiscard]] PrefetchCursor cursor() const { return PrefetchCursor(stretches_); }
  [[nodiscard]] int64_t lines() const { return bytes_ / kLineBytes; }

 private:
  void add(const KeyBlock& block, const Heads& tensor, Range heads) {
    const int64_t row_bytes = tensor.width * tensor.dim_stride;
    const bool side_by_side = heads.size() == 1 || (tensor.head_stride > 0 && tensor.head_stride <= 2 * row_bytes);
    // Rarer layouts are left to the hardware's own prefetcher.
    if (!tensor.rows_are_dense() || !side_by_side) return;
    const int64_t token_bytes = (heads.size() - 1) * tensor.head_stride + row_bytes;
    for (const KeyRun& run : block.runs()) {
      const std::byte* first = tensor.row(run.batch, run.token, heads.begin);
      if (tensor.token_stride == token_bytes) {
        add(first, run.count * token_bytes);
      } else {
        for (int64_t n = 0; n < run.count; ++n) add(first + n * tensor.token_stride, token_bytes);
      }
    }
  }

  void add(const std::byte* first, int64_t bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(first);
    stretches_[count_++] = {address / kLineBytes * kLineBytes, address + bytes, kLineBytes};
    bytes_ += bytes;
  }

  int count_ = 0;
  int64_t bytes_ = 0;
  Stretch stretches_[2 * kMaxBlockKv + 1];
};

}  // namespace fourstroke::cpu
