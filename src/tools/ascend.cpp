#include "tools/ascend.h"

#include "tools/ascend_export.h"
#include "tools/ascend_trial.h"
#include "tools/ascend_tuner.h"

namespace fourstroke::tools {
namespace {

struct Validated {
  explicit Validated(const AscendCall& call)
      : chip(ascend::chip_of_target(call.target)), problem(make_problem(call.q, call.k, call.v, call.options)) {
    ascend::kFeatures.check(problem.features, "the Ascend kernel");
    tables = bind_tables(problem, arguments_of(call.options));
    if (problem.block_mask) problem.block_density = sample_block_density(problem, tables.block_mask);
  }

  const ascend::Chip& chip;
  Problem problem;
  Tables tables;
};

}  // namespace

std::string simulate(const AscendCall& call, std::optional<bool> with_values, bool with_timeline) {
  const Validated valid(call);
  return ascend::simulate_to_json(valid.problem, valid.tables, valid.chip, call.overrides, with_values, with_timeline);
}

std::string tune(const AscendCall& call) {
  const Validated valid(call);
  return ascend::tune(valid.problem, valid.tables, valid.chip, call.overrides).to_json();
}

void export_problem(const AscendCall& call, const std::filesystem::path& folder, double estimated_us) {
  const Validated valid(call);
  ascend::export_problem(valid.problem, valid.tables, ascend::make_plan(valid.problem, valid.chip, call.overrides),
                         estimated_us, folder);
}

}  // namespace fourstroke::tools
