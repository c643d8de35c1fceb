// Problems for the Ascend tests, and what to ask of their outcomes.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "tools/ascend_trial.h"

namespace fourstroke::ascend {

struct Case {
  std::string chip = "950pr";
  int64_t batch = 1, heads = 2, kv_heads = 1, q_len = 24, kv_len = 200, dim = 32, v_dim = 32;
  DType dtype = DType::float16;
  Layout layout = Layout::bshd;
  bool causal = false;
  std::vector<int64_t> kv_lens{};
  std::optional<int64_t> q_offset{};
  std::optional<double> scale{};
  Window window{};
  int64_t keep_first = 0;
  std::optional<int64_t> chunk{};
  bool latent = false;
  Numbers numbers = Numbers::plain;
  bool key_columns = false, value_columns = false;
  std::optional<Format> out_format{};
  std::optional<double> softcap{};
  /// A problem points into these, so the case must outlive it.
  std::vector<uint8_t> block_mask{};  ///< [batch, heads or 1, row blocks, key blocks]
  BlockSize block_size{};
  std::vector<int64_t> block_table{};  ///< [batch, kv_len / page_size]
  int64_t page_size = 0;
  std::vector<int64_t> cu_seqlens_q{},
      cu_seqlens_k{};  ///< For Layout::thd, in which q_len and kv_len count all tokens.
  std::vector<int64_t> kv_starts{};
  std::vector<float> sinks{};
  std::optional<fourstroke::Buffer> mask{};
  int64_t rope_dim = 0;
  Overrides set{};
  uint32_t seed = 1;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] Options options() const;
  [[nodiscard]] Problem problem() const;
  [[nodiscard]] Tables tables() const { return view_tables(problem(), arguments_of(options())); }
  [[nodiscard]] const Chip& target() const { return chip_of_target("ascend-" + chip); }
  [[nodiscard]] KernelPlan plan() const { return make_plan(problem(), target(), set); }
  [[nodiscard]] Trial trial() const { return {problem(), tables(), target(), set, seed}; }
};

/// Seeded draws.
struct Dice {
  std::mt19937 random;

  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(random() % (high - low + 1)); }
  bool one_in(int64_t n) { return between(1, n) == 1; }
};

/// Hides a third of the scores, and if it is additive shifts the others. It is broadcast along some axes.
void add_mask(Case& setup, DType dtype, Dice& dice);

/// A hazard of this kind, in a buffer or flag whose name holds `place`.
testing::AssertionResult found(const Outcome& outcome, model::HazardKind kind, const std::string& place = "");
/// No hazard, and at most twice the error of rounding, plus what the kernel quantizes on purpose.
testing::AssertionResult clean(const Outcome& outcome);
/// That, with as many full barriers as planned. Every third seed asks for no lse.
void expect_clean(const Case& setup);

}  // namespace fourstroke::ascend
