// What a call asks for beyond plain attention, and what a kernel takes. A kernel lists each feature that it takes and
// never "all", so a new one is refused by name everywhere until a kernel claims it.
#pragma once

#include <bit>
#include <initializer_list>

#include "core/error.h"

namespace fourstroke {

enum class Feature : std::uint8_t {
  // Numbers. A format counts whichever of q, k and v is in it.
  mixed_types,
  quantized_q,
  int8,
  fp8_e4m3,
  mxfp8,
  q8_0,
  q4_0,
  zero_points,
  channel_scales,
  out_format,
  // Where the keys are.
  packed,
  kv_starts,
  block_table,
  rope,
  // Which keys a query sees.
  causal,
  window,
  keep_first,
  chunk,
  mask,
  float64_mask,
  block_mask,
  indices,
  mask_mod,
  // Scores and weights.
  softcap,
  alibi_slopes,
  sinks,
  dropout,
  score_mod,
  // Calls that run in several steps, and hand float32 from one to the next.
  share_prefix,
  mla,
  count  ///< Not a feature: the place of the next one.
};

/// As the caller would spell it.
const char* name_of(Feature feature);

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> list) {
    for (const Feature feature : list) add(feature);
  }

  constexpr void add(Feature feature, bool used = true) { bits_ |= std::uint64_t{used} << static_cast<int>(feature); }
  [[nodiscard]] constexpr bool has(Feature feature) const { return (bits_ >> static_cast<int>(feature) & 1) != 0; }
  [[nodiscard]] constexpr Features operator|(Features more) const {
    more.bits_ |= bits_;
    return more;
  }

  /// Why `taker`, who has declared these features, does not take a call with those that are `wanted`; empty if it does.
  template <class... Parts>
  [[nodiscard]] std::string refusal(Features wanted, const Parts&... taker) const {
    const std::uint64_t missing = wanted.bits_ & ~bits_;
    if (missing == 0) return {};
    return concat(taker..., " does not take ", name_of(static_cast<Feature>(std::countr_zero(missing))));
  }
  /// Throws that refusal.
  template <class... Parts>
  void check(Features wanted, const Parts&... taker) const {
    if (const std::string reason = refusal(wanted, taker...); !reason.empty()) fail(reason);
  }

 private:
  static_assert(static_cast<int>(Feature::count) < 64);
  std::uint64_t bits_ = 0;
};

struct Options;
struct Problem;

Features features_of(const Problem& problem, const Options& options);

}  // namespace fourstroke
