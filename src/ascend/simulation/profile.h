// A simulation's timing in words and in JSON. Every figure in it is an estimate.
#pragma once

#include "ascend/simulation/simulation.h"
#include "plan/json.h"

namespace fourstroke::ascend::model {

/// The time, the shares of the chip's peaks, each pipe's utilization and stalls, and the bottleneck.
void add_profile(JsonObject& json, const KernelPlan& plan, const Simulation& simulation);

/// The spans of the slowest group's attention kernel, in cycles.
JsonObject timeline_of(const KernelPlan& plan, const Simulation& simulation);

}  // namespace fourstroke::ascend::model
