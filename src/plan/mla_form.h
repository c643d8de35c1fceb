// Whether MLA is cheaper with its up-projections absorbed into the queries and the output, or applied to the keys.
#pragma once

#include "core/visibility.h"
#include "fourstroke/mla.h"

namespace fourstroke {

/// `absorbed` is the problem over the latents. Counts multiplications for one head, from the sequence alone.
/// With DeepSeek's widths, expanding wins from about 170 queries over a long context, and always for a fresh prompt.
inline MlaForm cheaper_form(const Problem& absorbed, const Sequence& sequence, int64_t nope_width, int64_t v_width) {
  // Each query has its own few keys, but all would have to be expanded.
  if (absorbed.indices || sequence.q_len == 0) return MlaForm::absorbed;
  const auto queries = static_cast<double>(sequence.q_len);
  const auto keys = static_cast<double>(seen_by_any(absorbed, sequence, {0, sequence.q_len}).within({0, kOpen}).size());
  const double pairs = queries * static_cast<double>(seen_by(absorbed, sequence, sequence.q_len / 2).count());
  const int64_t latent = absorbed.v_head_dim;
  const auto projection = static_cast<double>((nope_width + v_width) * latent);
  // The rotary columns cost the same either way.
  const double absorbing = pairs * static_cast<double>(2 * latent) + queries * projection;
  const double expanding = pairs * static_cast<double>(nope_width + v_width) + keys * projection;
  return expanding < absorbing ? MlaForm::expanded : MlaForm::absorbed;
}

}  // namespace fourstroke
