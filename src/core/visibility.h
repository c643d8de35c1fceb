// Which keys a query sees by its position alone: lengths, causality, window and chunk. Masks narrow this further.
#pragma once

#include "core/problem.h"

namespace fourstroke {

/// At most two runs of keys, which may overlap.
struct VisibleKeys {
  Range kept;  ///< The leading keys that keep_first holds outside the window.
  Range near;

  [[nodiscard]] bool contains(int64_t key) const { return near.contains(key) || kept.contains(key); }
  /// From the first to the last visible key within `keys`.
  [[nodiscard]] Range within(Range keys) const { return hull(intersect(kept, keys), intersect(near, keys)); }
  [[nodiscard]] int64_t count() const { return kept.size() + near.size() - intersect(kept, near).size(); }
};

/// Both ends of each run grow with the position. So the lower ends of query `from` and the upper ends of query `to`
/// give the union over the queries between them if from <= to, and the intersection otherwise.
inline VisibleKeys keys_between(const Problem& problem, const Sequence& sequence, int64_t from, int64_t to) {
  const int64_t low = from + sequence.q_offset;
  const int64_t high = to + sequence.q_offset;
  Range allowed = sequence.valid_keys;
  if (problem.causal) allowed.end = std::min(allowed.end, high + 1);
  if (problem.chunk != 0) {
    allowed = intersect(allowed, {round_down(low, problem.chunk), round_down(high, problem.chunk) + problem.chunk});
  }
  return {.kept = intersect(allowed, {0, problem.keep_first}),
          .near = intersect(allowed, {low - problem.window_left, high + problem.window_right + 1})};
}

inline VisibleKeys seen_by(const Problem& problem, const Sequence& sequence, int64_t query) {
  return keys_between(problem, sequence, query, query);
}

inline VisibleKeys seen_by_any(const Problem& problem, const Sequence& sequence, Range queries) {
  return keys_between(problem, sequence, queries.begin, queries.end - 1);
}

inline VisibleKeys seen_by_all(const Problem& problem, const Sequence& sequence, Range queries) {
  return keys_between(problem, sequence, queries.end - 1, queries.begin);
}

/// The queries that a range of one KV head's rows belongs to.
inline Range queries_of(const Problem& problem, Range rows) {
  return {rows.begin / problem.group, ceil_div(rows.end, problem.group)};
}

}  // namespace fourstroke
