#include "ascend/backend.h"

#include "ascend/host/npu.h"
#include "ascend/host/plan.h"
#include "ascend/simulation/simulation.h"

namespace fourstroke::ascend {
namespace {

class ModelPlan final : public AscendPlan {
 public:
  using AscendPlan::AscendPlan;

  /// The kernel's workspace is in the model's memory.
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }

  void run(const Problem& problem, const Operands& operands, std::byte* /*workspace*/,
           Executor& /*executor*/) const override {
    const model::Simulation simulation =
        model::simulate(kernel_plan(), problem, operands, model::kernels_for(kernel_plan()));
    if (!simulation.hazards.empty()) fail("the model found a hazard: ", simulation.hazards.front().text());
    store(simulation.results, problem, operands);
  }
};

Backend model_backend(const Chip& chip) {
  const auto plan = [&chip](const Problem& problem, const Overrides& overrides, int /*workers*/) {
    return std::make_unique<ModelPlan>(make_plan(problem, chip, overrides));
  };
  return {.info = {concat("ascend-model:", chip.name), kVerification, ""},
          .target = target_of(chip),
          .features = kFeatures,
          .limits = [&chip](const Problem& problem) { return limits(problem, chip); },
          .plan = plan,
          .weighs_block_mask = true};
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all;
  all.reserve(kChips.size() + 1);
  for (const Chip& chip : kChips) all.push_back(model_backend(chip));
#ifdef __linux__
  all.push_back(npu_backend());
#endif
  return all;
}

}  // namespace fourstroke::ascend
