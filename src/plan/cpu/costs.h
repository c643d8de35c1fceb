// What the work of a forward pass is taken to cost. These estimates weigh tasks against each other.
#pragma once

#include "core/visibility.h"
#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

class Costs {
 public:
  Costs(const Problem& problem, const Chip& chip) : problem_(problem), chip_(chip) {}

  [[nodiscard]] int64_t head_dims() const { return problem_.head_dim + problem_.v_head_dim; }
  [[nodiscard]] int64_t key_bytes() const {
    return problem_.k_encoding.bytes(problem_.head_dim) +
           (problem_.v_is_view_of_k ? 0 : problem_.v_encoding.bytes(problem_.v_head_dim));
  }
  [[nodiscard]] double flops(double rows, double keys) const {
    return 2 * rows * keys * static_cast<double>(head_dims());
  }

  [[nodiscard]] double task_nanoseconds(int64_t rows, double keys, bool bfloat16) const {
    const double rate = chip_.flops() * (bfloat16 ? chip_.bfloat16_gain : 1);
    return std::max(flops(static_cast<double>(rows), keys + kRowOverheadKeys) / rate,
                    keys * static_cast<double>(key_bytes()) / Chip::kReadBytes);
  }

  /// The keys of one KV head that any query sees. Each comes from memory once, and the tasks of other rows find it in a
  /// cache.
  [[nodiscard]] double keys_seen() const {
    double keys = 0;
    for (const Sequence& sequence : problem_.sequences) {
      if (sequence.q_len > 0) keys += static_cast<double>(seen_by_any(problem_, sequence, {0, sequence.q_len}).count());
    }
    return keys;
  }

  /// How many of `keys` the middle query sees, which is about what the average query does.
  [[nodiscard]] double typical_keys(const Sequence& sequence, Range queries, Range keys) const {
    if (problem_.indices) return static_cast<double>(keys.size());
    return static_cast<double>(seen_by(problem_, sequence, (queries.begin + queries.end) / 2).count_within(keys));
  }

 private:
  /// Packing and writing a row costs as much as this many keys.
  static constexpr double kRowOverheadKeys = 12;

  const Problem& problem_;
  const Chip& chip_;
};

}  // namespace fourstroke::cpu
