// The tensors among the options. A problem knows only their forms; each run brings its own.
#pragma once

#include "core/problem.h"

namespace fourstroke {

struct Tables {
  Table mask;              ///< [batch, head, query, key]
  Table alibi_slopes;      ///< [batch, head]
  Table sinks;             ///< [head]
  Table block_table;       ///< [batch, page]
  Table block_mask;        ///< [batch, head, row block, key block]
  Table indices;           ///< [batch, q_begin + query, n, KV head]
  Table q_rope, k_rope;    ///< [batch, token, head, column], as the slots of q and k count
  Lengths<Table> lengths;  ///< Only on a device.
  std::uint64_t seed = 0;  ///< Of dropout.
  MaskMod* mask_mod = nullptr;
  ScoreMod* score_mod = nullptr;

  [[nodiscard]] bool has_mods() const { return mask_mod != nullptr || score_mod != nullptr; }
  void start_mods(int workers) const {
    if (mask_mod != nullptr) mask_mod->start(workers);
    if (score_mod != nullptr) score_mod->start(workers);
  }
};

/// An entry of the block table. The table was checked before the run, but another thread of the caller may have changed
/// it since: then the result is wrong, yet we read nothing outside the pool.
inline int64_t page_at(const Problem& problem, const Table& block_table, int64_t row, int64_t column) {
  const int64_t page = block_table.index(row, column);
  return page >= 0 && page < problem.pool_pages ? page : 0;
}

/// The pool's page that holds page `index` of a sequence.
inline int64_t page_of(const Problem& problem, const Table& block_table, int64_t sequence, int64_t index) {
  return page_at(problem, block_table, sequence, problem.sequences[sequence].first_page + index);
}

/// Where a key lies in K and V. `sequence` is entry `index` of the batch.
inline Slot key_slot(const Problem& problem, const Tables& tables, int64_t index, const Sequence& sequence,
                     int64_t key) {
  if (!problem.block_table) return {index, sequence.kv_begin + key};
  return {page_at(problem, tables.block_table, index, sequence.first_page + key / problem.page_size),
          key % problem.page_size};
}

inline Slot key_slot(const Problem& problem, const Tables& tables, int64_t sequence, int64_t key) {
  return key_slot(problem, tables, sequence, problem.sequences[sequence], key);
}

/// Calls visit(name, the same member of each of `all`) for the tensors that a run on the host reads.
template <class Visit, class... All>
void for_each_table(const Visit& visit, All&... all) {
  visit("mask", all.mask...);
  visit("alibi_slopes", all.alibi_slopes...);
  visit("sinks", all.sinks...);
  visit("block_table", all.block_table...);
  visit("block_mask", all.block_mask...);
  visit("indices", all.indices...);
  visit("q_rope", all.q_rope...);
  visit("k_rope", all.k_rope...);
}

/// The same for those that say where sequences lie.
template <class Visit, class... All>
void for_each_length(const Visit& visit, All&... all) {
  visit("cu_seqlens_q", all.cu_seqlens_q...);
  visit("cu_seqlens_k", all.cu_seqlens_k...);
  visit("kv_lens", all.kv_lens...);
  visit("kv_starts", all.kv_starts...);
  visit("q_offset", all.q_offset...);
}

/// Calls visit(name, tensor) for each tensor that is given.
template <class Visit>
void for_each_argument(const Arguments& arguments, const Visit& visit) {
  const auto if_given = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (tensor) visit(name, *tensor);
  };
  for_each_table(if_given, arguments);
  for_each_length(if_given, arguments);
}

/// The options that belong to a run on `device`, and not to its plan.
Arguments arguments_of(const Options& options, Device device = {});
/// `given`, with whatever it leaves out taken from `defaults`.
Arguments with_defaults(Arguments given, const Arguments& defaults);

/// Checks types and shapes only, so it also serves for planning.
Tables view_tables(const Problem& problem, const Arguments& arguments);

/// For a run: also checks that they are the tables which were planned for, and every page id and key index that the run
/// will use. Allocates nothing.
Tables bind_tables(const Problem& problem, const Arguments& arguments);

/// The share of the keys that queries see by position which the block mask leaves visible. Planning must stay quick, so
/// this is an estimate from a fixed number of samples.
double sample_block_density(const Problem& problem, const Table& block_mask);

}  // namespace fourstroke
