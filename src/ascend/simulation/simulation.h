// Runs a plan's kernels on the model of its chip.
#pragma once

#include "ascend/host/staging.h"
#include "ascend/model/device.h"

namespace fourstroke::ascend::model {

/// Each is called once as every core.
struct Kernels {
  std::function<void(const KernelArguments&, const TilingData&)> prepare, attention, combine;
};

/// The variants that a build for the NPU would launch.
Kernels kernels_for(const KernelPlan& plan);

struct Simulation {
  Results results;  ///< Meaningless if there is a hazard.
  std::vector<Hazard> hazards;
  Statistics statistics;
  LaunchTiming attention;
  uint64_t tiles = 0, played_tiles = 0;  ///< Of the group whose timing that is.
  double estimated_us = 0;
};

Simulation simulate(const KernelPlan& plan, const Problem& problem, const Operands& operands, const Kernels& kernels,
                    const Interceptor& interceptor = {});

/// Without values: plays the group with the most work. If that takes more than `instructions` a core, the rest of its
/// tiles are taken to go at the same pace.
Simulation sample(const KernelPlan& plan, const Problem& problem, const Tables& tables, uint64_t instructions,
                  uint64_t checked_instructions);

}  // namespace fourstroke::ascend::model
