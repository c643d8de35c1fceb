#include "ascend/backend.h"

#include "ascend/host/npu.h"
#include "ascend/model/simulation.h"
#include "plan/ascend/report.h"

namespace fourstroke::ascend {
namespace {

Results run_on_model(const KernelPlan& plan, const Problem& problem, const Operands& operands) {
  model::Simulation simulation = model::simulate(plan, problem, operands, model::kernels_for(plan));
  if (!simulation.hazards.empty()) fail("the model found a hazard: ", simulation.hazards.front().text());
  return std::move(simulation.results);
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all;
  all.reserve(kChips.size() + 1);
  for (const Chip& chip : kChips) {
    all.push_back(make_backend({concat("ascend-model:", chip.name), kVerification, ""}, chip, run_on_model));
  }
#ifdef FOURSTROKE_ASCEND_CHIP
  all.push_back(npu_backend());
#endif
  return all;
}

}  // namespace fourstroke::ascend
