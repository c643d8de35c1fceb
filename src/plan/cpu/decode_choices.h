// What the planner decides about the decode kernel alone: its arithmetic and its tiles. Both change rounding, so they
// may look at neither the layout nor the rest of the batch.
#pragma once

#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

inline bool has_integer_codes(const Encoding& encoding) {
  return encoding.format == Format::int8 || encoding.in_blocks();
}

/// Whether the decode kernel multiplies the codes of K or V as they are, by Q and P in 16-bit integers.
inline bool decodes_in_int16(const Problem& problem, const Chip& chip, std::optional<bool> forced) {
  const bool possible =
      chip.int16_decode && (has_integer_codes(problem.k_encoding) || has_integer_codes(problem.v_encoding));
  if (forced == true && !possible) {
    fail("arithmetic is int16; expected k or v in int8, q8_0 or q4_0, and a CPU path with integer decode");
  }
  // The error is relative to a row's largest element, so a narrow row may have none that it is small against.
  constexpr int64_t kLeastWidth = 16;
  // Only bfloat16 has room for that error. A quantized result is promised to be that of the float32 one.
  const bool permitted =
      problem.precision == Precision::fast || (problem.out_dtype == DType::bfloat16 && !problem.out_format);
  return forced.value_or(possible && permitted && std::min(problem.head_dim, problem.v_head_dim) >= kLeastWidth);
}

/// Over few keys, the rounding of Q would show in the lse, and integer products would save next to nothing.
inline bool averages_int16_roundings(const Problem& problem, const Sequence& sequence) {
  constexpr int64_t kLeastInt16Keys = 256;
  return problem.precision == Precision::fast || sequence.valid_keys.size() >= kLeastInt16Keys;
}

/// Long tiles spread the softmax's fixed cost over more keys. Short ones stay in the cache, which matters more the
/// fewer rows use them, and the further apart the tokens of bshd lie. This assumes bshd whatever the layout is.
inline int64_t decode_tile_keys(const Problem& problem, int64_t rows, bool int16) {
  if (problem.all_in(Format::mxfp8)) return kScaleBlock;
  // A call of a mod has a fixed cost that outweighs what follows.
  if (has_mods(problem)) return kMaxBlockKv;
  // 16 rows that lie this many bytes apart fill all ways of the L1 sets that they fall into.
  constexpr int64_t kLongToken = 2048;
  const int64_t token_bytes = problem.kv_heads * problem.k_encoding.bytes(problem.head_dim);
  // Codes are read from the cache only once, and so need not stay in L1.
  if (int16 && has_integer_codes(problem.k_encoding) && has_integer_codes(problem.v_encoding)) {
    return token_bytes > kLongToken ? 32 : 64;
  }
  const bool reread = rows > kFewBundles * kBundleRows;
  if (token_bytes > kLongToken || (token_bytes == kLongToken && !reread)) return 16;
  // The keys of a tile should share V's MX scales.
  return (token_bytes >= kLongToken / 4 && !reread) || problem.v_encoding.column_scales ? 32 : 64;
}

}  // namespace fourstroke::cpu
