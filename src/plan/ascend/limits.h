// Why each decision of a plan is no higher than it is.
#pragma once

#include "plan/ascend/planner.h"

namespace fourstroke::ascend {

enum class Bound : uint8_t { optimum, caller, hardware, estimate, nothing };

struct Limit {
  const Decision& decision;
  Bound bound;
  std::string reason;
};

/// Tries each decision one step better, with the others as they are, and says what goes wrong.
std::vector<Limit> find_limits(const KernelPlan& plan);

}  // namespace fourstroke::ascend
