// Searches the legal Ascend plans for the one that the model finds fastest.
#pragma once

#include "ascend/simulation/simulation.h"

namespace fourstroke::ascend {

struct TunedPlan {
  Overrides set;  ///< What makes this plan, with the caller's own.
  Design design;
  double closed_form_us = 0, estimated_us = 0;
};

struct Tuning {
  TunedPlan by_default;
  std::vector<TunedPlan> best;  ///< Fastest first. The default is among the candidates.
  size_t tried = 0;

  [[nodiscard]] std::string to_json() const;
};

/// Leaves alone the decisions in `pinned`.
Tuning tune(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& pinned);

}  // namespace fourstroke::ascend
