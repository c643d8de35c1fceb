// What the planner decides about the prefill kernel alone: its arithmetic.
#pragma once

#include "plan/cpu/plan.h"

namespace fourstroke::cpu {

/// Rounding to bfloat16 adds about as much error as rounding the result does, but only on average over many values.
inline constexpr int64_t kLeastBfloat16Outputs = 1024;
inline constexpr int64_t kLeastBfloat16Width = 16;
/// For V in another type, the average has to be over many keys too.
inline constexpr int64_t kLeastRoundedKeys = 16;

inline bool is_bfloat16(const Encoding& encoding) { return encoding == Encoding{std::nullopt, DType::bfloat16}; }

inline bool all_bfloat16(const Problem& problem) {
  return is_bfloat16(problem.q_encoding) && is_bfloat16(problem.k_encoding) && is_bfloat16(problem.v_encoding);
}

/// Whether bfloat16 instructions give exact scores, and so round only P and a quantized V. K's codes are exact in
/// bfloat16, but a scale for each column would have to go into Q. Dropout's gain would give the largest weights, which
/// are otherwise exact, all the same rounding error.
inline bool suits_bfloat16(const Problem& problem) {
  const Encoding& k = problem.k_encoding;
  return is_bfloat16(problem.q_encoding) && (k.format ? !k.column_scales && !k.wide_zero_points : is_bfloat16(k)) &&
         (problem.v_encoding.format || is_bfloat16(problem.v_encoding)) && !problem.dropout;
}

inline Arithmetic choose_prefill_arithmetic(const Problem& problem, const Chip& chip,
                                            std::optional<Arithmetic> forced) {
  const bool fast = problem.precision == Precision::fast;
  const bool possible = chip.bfloat16_gain > 0 && (fast || suits_bfloat16(problem));
  if (forced == Arithmetic::bfloat16 && !possible) {
    fail(
        "arithmetic is bfloat16; expected a CPU path with such instructions, and either precision 'fast' or no "
        "dropout, q in bfloat16, and k and v in that type or quantized, with no scales by channel in k");
  }
  if (forced) return *forced;
  // Integer sums need one factor for a whole row, and no offset.
  const auto integral = [](const Encoding& encoding) { return !encoding.asymmetric && !encoding.column_scales; };
  if (problem.all_in(Format::int8) && integral(problem.q_encoding) && integral(problem.k_encoding) &&
      integral(problem.v_encoding)) {
    return Arithmetic::int8;
  }
  if (problem.all_in(Format::mxfp8)) return Arithmetic::mxfp8;
  // The promised tolerance is that of the result's type, and only bfloat16's has room for the rounding of P.
  const bool tolerated = fast || problem.out_dtype == DType::bfloat16;
  const bool wide = std::min(problem.head_dim, problem.v_head_dim) >= kLeastBfloat16Width;
  return possible && tolerated && wide ? Arithmetic::bfloat16 : Arithmetic::float32;
}

/// Whether a sequence is large enough for the roundings of Arithmetic::bfloat16 to average out.
inline bool averages_roundings(const Problem& problem, const Sequence& sequence) {
  return sequence.q_len >= ceil_div(kLeastBfloat16Outputs, problem.heads * problem.v_head_dim) &&
         (is_bfloat16(problem.v_encoding) || sequence.valid_keys.size() >= kLeastRoundedKeys);
}

}  // namespace fourstroke::cpu
