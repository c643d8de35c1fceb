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

/// The estimate is not fine enough to act on a smaller gain.
inline constexpr double kResolution = 0.03;

/// A decision's next value on the way to the optimum; the present one if it is there.
struct Step {
  uint32_t Design::*field;
  uint32_t better;
  const char* optimum;

  /// Nothing if there is no step to take, or the chip rules it out whatever its capacities.
  [[nodiscard]] std::optional<Design> applied_to(const Chip& chip, const Workload& workload, Design design,
                                                 uint32_t cores) const;
  [[nodiscard]] const char* obstacle(const Chip& chip, const Workload& workload, const Design& design) const;
};

std::vector<Step> steps_of(const Workload& workload, const Design& design);

/// Tries each decision one step better, with the others as they are, and says what goes wrong.
std::vector<Limit> find_limits(const KernelPlan& plan);

}  // namespace fourstroke::ascend
