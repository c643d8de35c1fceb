// The position rule (position.h) in the host's terms: a problem, one of its sequences, and ranges of queries.
#pragma once

#include "core/position.h"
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
  [[nodiscard]] int64_t count_within(Range keys) const {
    return VisibleKeys{intersect(kept, keys), intersect(near, keys)}.count();
  }
};

inline PositionRule position_rule(const Problem& problem) {
  return {problem.causal, problem.window_left, problem.window_right, problem.keep_first, problem.chunk};
}

/// seen_keys() for two of a sequence's queries.
inline VisibleKeys keys_between(const Problem& problem, const Sequence& sequence, int64_t from, int64_t to) {
  const auto [kept, near] = seen_keys<int64_t>(position_rule(problem), from + sequence.q_offset, to + sequence.q_offset,
                                               {sequence.valid_keys.begin, sequence.valid_keys.end});
  return {{kept.begin, kept.end}, {near.begin, near.end}};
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

/// The sequence without its leading queries that are only left padding: those that stand before its first key, if they
/// see nothing or if queries and keys are the same tokens. Choices that change rounding must not count them.
inline Sequence without_padding(const Problem& problem, Sequence sequence) {
  if (!problem.causal && sequence.q_offset != 0) return sequence;
  const int64_t padding = std::clamp<int64_t>(sequence.valid_keys.begin - sequence.q_offset, 0, sequence.q_len);
  sequence.q_len -= padding;
  sequence.q_begin += padding;
  sequence.q_offset += padding;
  return sequence;
}

/// The queries that a range of one KV head's rows belongs to.
inline Range queries_of(const Problem& problem, Range rows) {
  return {rows.begin / problem.group, ceil_div(rows.end, problem.group)};
}

}  // namespace fourstroke
