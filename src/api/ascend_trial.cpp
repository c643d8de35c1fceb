#include "api/ascend_trial.h"

#include <cmath>
#include <numeric>
#include <random>

#include "ascend/model/profile.h"
#include "plan/ascend/checklist.h"
#include "plan/ascend/report.h"
#include "reference/reference.h"

namespace fourstroke::ascend {
namespace {

constexpr uint16_t kNotANumber = 0xFFFF;

/// Of the most that a run with values may take: minutes, and some gigabytes.
double share_of_limit(const Workload& workload) {
  constexpr double kMostMultiplications = 4e10, kMostElements = 5e8;
  const auto rows = static_cast<double>(workload.rows());
  const double widths = workload.padded_dim() + workload.padded_v_dim();
  const double keys = std::max<double>(workload.mean_keys, kLanes);
  // The cube pads rows to 16, and the reference looks at every key. A query's row is also held as float64, twice.
  const double padded_rows = std::max(rows, 4.0 * workload.batch * workload.kv_heads);
  const double multiplications = padded_rows * (keys * widths + 4.0 * workload.kv_tokens * std::max(workload.pages, 1U));
  const double elements = (4 * rows + static_cast<double>(workload.stored_rows())) * widths;
  return std::max(multiplications / kMostMultiplications, elements / kMostElements);
}

template <class Data>
BasicTensor<Data> dense(Data* data, DType dtype, const Shape& shape) {
  return {data, dtype, {shape.extents.begin(), shape.extents.begin() + shape.rank}};
}

/// Dense. `count(sequence)` gives the tokens to fill, and `locate(batch, token)` their places.
template <class Count, class Locate>
std::vector<uint16_t> normal_values(const Problem& problem, const Shape& shape, Layout layout, std::mt19937& random,
                                    Count count, Locate locate) {
  std::normal_distribution<float> normal;
  std::vector<uint16_t> values(std::accumulate(shape.extents.begin(), shape.extents.begin() + shape.rank, size_t{1}, std::multiplies<>()), kNotANumber);
  const MutableHeads view = output_view("values", dense<void>(values.data(), problem.dtype, shape), layout, shape);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (int64_t token = 0; token < count(problem.sequences[batch]); ++token) {
      const Slot slot = locate(batch, token);
      for (int64_t head = 0; head < view.heads; ++head) {
        std::byte* row = view.row(slot.batch, slot.token, head);
        for (int64_t d = 0; d < view.width; ++d) write_float(row + d * view.dim_stride, view.dtype, normal(random));
      }
    }
  }
  return values;
}

/// Points `view` at a float32 copy, which spares the reference a conversion for each multiplication.
std::vector<float> widen(Input& view, const std::vector<uint16_t>& values) {
  std::vector<float> wide(values.size());
  std::transform(values.begin(), values.end(), wide.begin(),
                 view.dtype == DType::float16 ? float16_to_float : bfloat16_to_float);
  view.data = reinterpret_cast<const std::byte*>(wide.data());
  view.dtype = view.encoding.dtype = DType::float32;
  for (int64_t* stride : {&view.batch_stride, &view.token_stride, &view.head_stride, &view.dim_stride}) *stride *= 2;
  return wide;
}

void measure(Outcome& outcome, const std::vector<double>& out, const std::vector<double>& exact, DType dtype) {
  double norm = std::numeric_limits<double>::min();
  double count = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    uint64_t rounded = 0;
    write_float(&rounded, dtype, exact[i]);
    norm += std::pow(exact[i], 2);
    count += exact[i] != 0 ? 1 : 0;
    outcome.error += std::pow(out[i] - exact[i], 2);
    outcome.rounding += std::pow(read_float(&rounded, dtype) - exact[i], 2);
  }
  outcome.error = std::sqrt(outcome.error / norm);
  outcome.rounding = std::sqrt(outcome.rounding / norm);
  // A few elements may all round luckily. They get one unit in the last place of a typical V each.
  const double last_place = dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
  outcome.tolerance = count >= 256 ? 2 * outcome.rounding : last_place * std::sqrt(count / norm);
}

void add_execution(JsonObject& json, const KernelPlan& plan, const model::Simulation& simulation, uint64_t barriers) {
  std::vector<JsonObject> hazards;
  for (const model::Hazard& hazard : simulation.hazards) {
    hazards.emplace_back().add("kind", name_of(hazard.kind)).add("core", hazard.core).add("pipe", hazard.pipe);
    hazards.back().add("buffer", hazard.buffer).add("source", hazard.source).add("message", hazard.message);
  }
  json.add("hazards", hazards).add("instructions", simulation.statistics.instructions);
  json.add("barriers", simulation.statistics.full_barriers).add("planned_barriers", barriers);
  model::add_profile(json, plan, simulation);
}

}  // namespace

Trial::Trial(const Problem& problem, const Chip& chip, const Overrides& overrides, uint32_t seed)
    : plan(make_plan(problem, chip, overrides)), kernels(model::kernels_for(plan)), problem_(problem) {
  if (const double share = share_of_limit(plan.workload); share > 1) {
    fail("the problem is ", std::setprecision(2), share, " times too large to simulate with values; use fewer heads, sequences or tokens, or do without values");
  }
  std::mt19937 random(seed);
  const auto queries = [](const Sequence& sequence) { return sequence.q_len; };
  const auto keys = [](const Sequence& sequence) { return sequence.valid_keys.end; };
  const auto query_slot = [&](int64_t batch, int64_t token) { return Slot{batch, problem.sequences[batch].q_begin + token}; };
  const auto key_slot = [&](int64_t batch, int64_t key) { return problem.slot(batch, key); };
  q_ = normal_values(problem, problem.q_shape, problem.layout, random, queries, query_slot);
  k_ = normal_values(problem, problem.k_shape, problem.kv_layout(), random, keys, key_slot);
  if (!plan.workload.latent) v_ = normal_values(problem, problem.v_shape, problem.kv_layout(), random, keys, key_slot);
  Operands exact = operands(exact_, exact_lse_);
  const std::vector<float> k = widen(exact.k, k_);
  const std::vector<float> v = widen(exact.v, plan.workload.latent ? k_ : v_);
  reference::attend(problem, exact);
}

Operands Trial::operands(std::vector<double>& out, std::vector<float>& lse) const {
  lse.resize((problem_.layout == Layout::thd ? 1 : problem_.batch()) * problem_.heads * problem_.q_tokens);
  out.resize(lse.size() * problem_.v_head_dim);
  const Layout layout = problem_.layout;
  const auto input = [&](const char* name, const std::vector<uint16_t>& values, const Shape& shape, Layout order) {
    return heads_view(name, dense<const void>(values.data(), problem_.dtype, shape), order);
  };
  const Heads k = input("k", k_, problem_.k_shape, problem_.kv_layout());
  Heads v = plan.workload.latent ? k : input("v", v_, problem_.v_shape, problem_.kv_layout());
  v.width = problem_.v_head_dim;
  const Shape out_shape = problem_.out_shape();
  const Shape lse_shape = problem_.lse_shape();
  return {input("q", q_, problem_.q_shape, layout), k, v,
          output_view("out", dense<void>(out.data(), DType::float64, out_shape), layout, out_shape),
          writable(lse_view("lse", dense<void>(lse.data(), DType::float32, lse_shape), layout, lse_shape))};
}

Outcome Trial::run(const model::Interceptor& interceptor) const {
  std::vector<double> out;
  std::vector<float> lse;
  const Operands bound = operands(out, lse);
  Outcome outcome{model::simulate(plan, problem_, bound, kernels, interceptor)};
  store(outcome.simulation.results, plan, problem_, bound);
  measure(outcome, out, exact_, problem_.dtype);
  for (size_t i = 0; i < lse.size(); ++i) {
    const double error = lse[i] == exact_lse_[i] ? 0 : std::abs(lse[i] - exact_lse_[i]) / (1 + std::abs(lse[i]));
    if (error > outcome.lse_error || std::isnan(error)) outcome.lse_error = error;
  }
  return outcome;
}

std::string simulate_to_json(const Problem& problem, const Chip& chip, const Overrides& overrides,
                             std::optional<bool> with_values, bool with_timeline) {
  constexpr uint64_t kInstructions = 300'000, kCheckedInstructions = 100'000;
  const KernelPlan plan = make_plan(problem, chip, overrides);
  const bool values = with_values.value_or(share_of_limit(plan.workload) < 0.125);
  JsonObject json;
  json.add("version", 1).add("values", values);
  Outcome outcome;
  uint64_t barriers = planned_barriers(plan.tiling);
  if (values) {
    outcome = Trial(problem, chip, overrides, /*seed=*/1).run();
    json.add("error", outcome.error).add("tolerance", outcome.tolerance).add("lse_error", outcome.lse_error);
  } else {
    outcome.simulation = model::sample(plan, problem, kInstructions, kCheckedInstructions);
    // Those of the one group played, on the cores that came to their end.
    barriers = barriers / std::max(plan.tiling.cores, 1U) - outcome.simulation.statistics.cut_programs;
  }
  json.add("ok", outcome.simulation.hazards.empty() && outcome.accurate());
  add_execution(json, plan, outcome.simulation, barriers);
  if (with_timeline) json.add("timeline", model::timeline_of(plan, outcome.simulation));
  return json.add("verified", kVerification).add("plan", to_json(plan)).text();
}

}  // namespace fourstroke::ascend
