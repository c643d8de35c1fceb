// An MLA call: attention between two projections. docs/serving.md has the algebra.
#pragma once

#include "core/memory.h"
#include "fourstroke/mla.h"
#include "plan/backend.h"
#include "serving/rotary.h"

namespace fourstroke::serving {

class MlaCall {
 public:
  /// `latents` has one head, and is laid out as the options say.
  MlaCall(const MlaQueries& queries, const Input& latents, const Options& options,
          std::optional<int64_t> kv_capacity = {});

  /// That of the absorbed form.
  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Shape out_shape() const;

  /// A rotator turns q_rope by each query's position first.
  void run(const Outputs& outputs, MlaForm form, bool share_prefix = false, const Rotator* rotator = nullptr) const;

 private:
  void run_absorbed(const Problem& problem, const Input& q_rope, const Operands& results, bool share_prefix) const;
  void run_expanded(int64_t index, const Input& q_rope, const Operands& results) const;

  MlaQueries tensors_;
  Input q_nope_, q_rope_, latents_;
  Heads w_uk_, w_uv_;  ///< A head's rows lie along the token axis.
  Problem problem_;
  const Backend& backend_;
  Executor& executor_;
};

/// Supplies the head axis if it was left out.
Input latent_view(const Operand& latent_cache, Layout layout);

/// The first columns of each row.
inline Input leading_columns(Input view, int64_t width) {
  view.width = width;
  return view;
}

}  // namespace fourstroke::serving
