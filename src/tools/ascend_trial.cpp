#include "tools/ascend_trial.h"

#include <cmath>

#include "ascend/simulation/profile.h"
#include "plan/ascend/report.h"
#include "reference/reference.h"

namespace fourstroke::ascend {
namespace {

/// Of the most that a run with values may take: minutes, and some gigabytes.
double share_of_limit(const Workload& workload) {
  constexpr double kMostMultiplications = 4e10, kMostElements = 5e8;
  const auto rows = static_cast<double>(workload.rows());
  const double widths = workload.padded_dim() + workload.padded_v_dim();
  const double keys = std::max<double>(workload.mean_keys, kLanes);
  // The cube pads rows to 16, and the reference looks at every key. A query's row is also held as float64, twice.
  const double padded_rows = std::max(rows, 4.0 * workload.batch * workload.kv_heads);
  const double multiplications = padded_rows * (keys * widths + 4.0 * workload.most_keys);
  const double elements = (4 * rows + static_cast<double>(workload.stored_rows())) * widths;
  return std::max(multiplications / kMostMultiplications, elements / kMostElements);
}

const Workload& small_enough(const Workload& workload) {
  if (const double share = share_of_limit(workload); share > 1) {
    fail("the problem is ", std::setprecision(2), share,
         " times too large to simulate with values; use fewer heads, sequences or tokens, or do without values");
  }
  return workload;
}

void decode(const Input& source, const MutableHeads& target) {
  for_each_element(source, [&](int64_t batch, int64_t token, int64_t head, int64_t column) {
    write_float(target.row(batch, token, head) + column * target.dim_stride, target.dtype,
                read_value(source, {batch, token}, head, column));
  });
}

void add_execution(JsonObject& json, const KernelPlan& plan, const model::Simulation& simulation, uint64_t barriers) {
  std::vector<JsonObject> hazards;
  for (const model::Hazard& hazard : simulation.hazards) hazards.push_back(hazard.to_json());
  json.add("hazards", hazards).add("instructions", simulation.statistics.instructions);
  json.add("barriers", simulation.statistics.full_barriers).add("planned_barriers", barriers);
  model::add_profile(json, plan, simulation);
}

Basis refuted_by(model::HazardKind kind) {
  using enum model::HazardKind;
  if (kind == unwritten) return Basis::all_written;
  const bool invalid =
      kind == overflow || kind == misaligned || kind == bad_parameter || kind == unsupported || kind == softmax_tiling;
  return invalid ? Basis::valid_calls : Basis::ordering;
}

/// After a hazard the rest of a run means little, so it shows nothing.
Evidence evidence_of(const Outcome& outcome, bool with_values, uint64_t planned) {
  const model::Simulation& simulation = outcome.simulation;
  Evidence evidence{with_values && simulation.hazards.empty()};
  for (const model::Hazard& hazard : simulation.hazards) evidence.refuted.push_back(refuted_by(hazard.kind));
  if (simulation.hazards.empty() && !outcome.accurate()) evidence.refuted.push_back(Basis::accuracy);
  if (simulation.hazards.empty() && simulation.statistics.full_barriers != planned)
    evidence.refuted.push_back(Basis::barriers);
  return evidence;
}

}  // namespace

Trial::Trial(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& overrides, uint32_t seed)
    : plan(make_plan(problem, chip, overrides)),
      kernels(model::kernels_for(plan)),
      problem_(problem),
      inputs_(problem, small_enough(plan.workload), tables, seed) {
  const Operands exact = inputs_.operands(problem, exact_, exact_lse_);
  reference::attend(problem, exact);
  clear_unowned_rows(problem, exact);
}

Outcome Trial::run(const model::Interceptor& interceptor) const {
  std::vector<double> out;
  std::vector<float> lse;
  Operands bound = inputs_.operands(problem_, out, lse);
  const MutableHeads values = bound.out;
  if (!with_lse) bound.lse = {};
  Quantized codes;
  if (problem_.out_format) {
    codes = describe_quantized(problem_.out_shape(), problem_.dtype, {*problem_.out_format}, Role::q, problem_.layout);
    allocate(codes);
    bound.out = writable(input_view("out", codes, problem_.layout));
  }
  Outcome outcome{{plan.workload, problem_.dtype, exact_},
                  model::simulate(plan, problem_, bound, kernels, interceptor)};
  store(outcome.simulation.results, problem_, bound);
  if (problem_.out_format) decode(input_view("out", codes, problem_.layout), values);
  for (size_t i = 0; i < out.size(); ++i) outcome.error += std::pow(out[i] - exact_[i], 2);
  outcome.error = std::sqrt(outcome.error / squared_norm(exact_));
  for (size_t i = 0; with_lse && i < lse.size(); ++i) {
    const double error = lse[i] == exact_lse_[i] ? 0 : std::abs(lse[i] - exact_lse_[i]) / (1 + std::abs(lse[i]));
    if (error > outcome.lse_error || std::isnan(error)) outcome.lse_error = error;
  }
  return outcome;
}

std::string simulate_to_json(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& overrides,
                             std::optional<bool> with_values, bool with_timeline) {
  constexpr uint64_t kInstructions = 300'000, kCheckedInstructions = 100'000;
  const KernelPlan plan = make_plan(problem, chip, overrides);
  const bool values = with_values.value_or(share_of_limit(plan.workload) < 0.125);
  JsonObject json;
  json.add("version", 1).add("values", values);
  Outcome outcome;
  uint64_t barriers = planned_barriers(plan.tiling);
  if (values) {
    outcome = Trial(problem, tables, chip, overrides, /*seed=*/1).run();
    json.add("error", outcome.error).add("tolerance", outcome.tolerance).add("lse_error", outcome.lse_error);
  } else {
    outcome.simulation = model::sample(plan, problem, tables, kInstructions, kCheckedInstructions);
    // Those of the one group played, on the cores that came to their end.
    barriers = barriers / std::max(plan.tiling.cores, 1U) - outcome.simulation.statistics.cut_programs;
  }
  const Evidence evidence = evidence_of(outcome, values, barriers);
  json.add("ok", evidence.refuted.empty());
  add_execution(json, plan, outcome.simulation, barriers);
  if (with_timeline) json.add("timeline", model::timeline_of(plan, outcome.simulation));
  return json.add("verified", kVerification)
      .add("plan", to_json(plan, evidence))
      .add("report", design_report(plan, evidence))
      .text();
}

}  // namespace fourstroke::ascend
