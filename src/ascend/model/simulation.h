// Runs a plan's kernels on the model of its chip.
#pragma once

#include "ascend/host/runtime.h"
#include "ascend/model/device.h"

namespace fourstroke::ascend::model {

/// Each is called once as every core.
struct Kernels {
  std::function<void(const TilingData&, const DeviceTensors&)> attention, combine;
};

/// The variants that a build for the NPU would launch.
Kernels kernels_for(const KernelPlan& plan);

struct Simulation {
  Results results;  ///< Meaningless if there is a hazard.
  std::vector<Hazard> hazards;
  Statistics statistics;
};

Simulation simulate(const KernelPlan& plan, const Problem& problem, const Operands& operands, const Kernels& kernels,
                    const Interceptor& interceptor = {});

}  // namespace fourstroke::ascend::model
