// The planner's input: a summary of the problem. C++17: an exported project has this file.
#pragma once

#include <algorithm>
#include <map>

#include "plan/ascend/chip.h"
#include "plan/ascend/tasks.h"

namespace fourstroke::ascend {

inline constexpr uint32_t kElementBytes = 2;

constexpr const char* name_of(Numbers numbers) {
  return std::array{"16 bits", "AntiQuant", "INT8", "MXFP8"}.at(static_cast<size_t>(numbers));
}

struct Workload {
  uint32_t batch = 0, kv_heads = 0, group = 0, head_dim = 0, rope_dim = 0, v_head_dim = 0;
  bool packed = false;
  uint32_t q_tokens = 0, kv_tokens = 0;      ///< The token axes. With a page table, the second is the page size.
  uint32_t pool_pages = 0;                   ///< 0 without a page table.
  uint32_t most_queries = 0, most_keys = 0;  ///< That a sequence may have.
  bool has_q_offset = false;
  int64_t q_offset = 0;
  Numbers numbers = Numbers::plain;
  bool bfloat16 = false;
  OutputType output = OutputType::float16;
  float scale = 1, softcap = 0;
  bool key_columns = false, value_columns = false;  ///< int8 scales run along the width.
  bool latent = false;
  PositionRule rule;
  uint32_t block_rows = 0, block_keys = 0;  ///< Of the block mask; 0 without one.
  uint32_t mask_bytes = 0;                  ///< Of an element of the mask; 0 without one.

  // The rest is for estimates and reports. On a device the lengths are not known, and these are guesses.
  const char* layout = "BSND";
  uint32_t q_len = 0;                                  ///< The longest.
  std::map<uint32_t, uint32_t> q_lens{};               ///< How many sequences have each length.
  double queries = 0;                                  ///< In the whole batch.
  double mean_keys = 0;                                ///< That a query sees by its position.
  uint32_t longest_keys = 0;                           ///< That any query sees.
  double stored_keys = 0;                              ///< That some query sees, summed over the batch.
  bool mixed_lengths = false;                          ///< The sequences differ in their keys.
  double block_density = 1;                            ///< The share of the block mask that is true.
  bool blocks_by_head = false, blocks_by_row = false;  ///< The block mask differs along these.
  bool has_left_side = false, has_right_side = false;  ///< Of a window.

#if __cplusplus >= 202002L
  bool operator==(const Workload&) const = default;
#endif

  /// Of Q and P, and of K and V as the cube takes them.
  [[nodiscard]] uint32_t operand_bytes() const { return numbers == Numbers::int8 || numbers == Numbers::mxfp8 ? 1 : 2; }
  [[nodiscard]] uint32_t stored_bytes() const { return numbers == Numbers::plain ? 2 : 1; }
  [[nodiscard]] uint32_t out_bytes() const { return bytes_of(output); }
  /// An int8 P comes as two matrices: its codes, and what rounding to them has left.
  [[nodiscard]] uint32_t planes() const { return numbers == Numbers::int8 ? 2 : 1; }
  [[nodiscard]] double macs_per_cycle() const { return kCubeMacsPerCycle * kElementBytes / operand_bytes(); }
  /// The columns that C1 sums over, and those that a key has in GM.
  [[nodiscard]] uint32_t depth() const { return head_dim + rope_dim; }
  [[nodiscard]] uint32_t stored_columns() const { return depth() + (latent ? 0 : v_head_dim); }
  /// What one key of one head takes in GM, with its scales.
  [[nodiscard]] double key_bytes() const {
    const double codes = stored_bytes() * stored_columns();
    return numbers == Numbers::plain ? codes : numbers == Numbers::mxfp8 ? codes + codes / kMxBlock : codes + 8;
  }
  /// Rows of bytes need whole blocks, a row's maximum whole repeats, and an MX product whole pairs of scales.
  [[nodiscard]] uint32_t width_step() const {
    if (output == OutputType::int8) return kLanes;
    return numbers != Numbers::plain || output == OutputType::mxfp8 ? kBlockBytes : kFractal;
  }
  [[nodiscard]] uint32_t depth_step() const {
    return numbers == Numbers::mxfp8 ? kMxPair : kBlockBytes / operand_bytes();
  }
  [[nodiscard]] uint32_t rope_column() const { return pad(head_dim, std::max(width_step(), depth_step())); }
  [[nodiscard]] uint32_t padded_dim() const { return rope_column() + pad(rope_dim, kFractal); }
  [[nodiscard]] uint32_t padded_v_dim() const { return pad(v_head_dim, width_step()); }
  [[nodiscard]] uint64_t heads() const { return uint64_t{kv_heads} * group; }
  [[nodiscard]] bool paged() const { return pool_pages != 0; }
  /// Of q and of k.
  [[nodiscard]] uint64_t rows() const { return heads() * q_tokens * (packed ? 1 : batch); }
  [[nodiscard]] uint64_t stored_rows() const {
    return uint64_t{paged() ? pool_pages : packed ? 1 : batch} * kv_tokens * kv_heads;
  }
  [[nodiscard]] bool chunked() const { return rule.chunk != 0; }
  [[nodiscard]] bool sparse() const { return has_left_side || has_right_side || chunked() || block_rows != 0; }
  /// A row's first key moves with its position.
  [[nodiscard]] bool slides() const { return has_left_side || chunked(); }
  /// How many ends of a row's keys move with its position.
  [[nodiscard]] int edges() const { return (slides() ? 1 : 0) + (rule.causal || has_right_side || chunked() ? 1 : 0); }
};

}  // namespace fourstroke::ascend
