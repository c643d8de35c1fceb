#include "api/ascend_trial.h"

#include <cmath>
#include <random>

#include "plan/ascend/checklist.h"
#include "plan/ascend/report.h"
#include "reference/reference.h"

namespace fourstroke::ascend {
namespace {

constexpr uint16_t kNotANumber = 0xFFFF;

void check_size(const KernelPlan& plan) {
  constexpr double kMostMultiplications = 4e10;
  constexpr double kMostElements = 5e8;
  const Workload& workload = plan.workload;
  const double kv_heads = 1.0 * workload.batch * workload.kv_heads;
  const double rows = kv_heads * workload.group * workload.q_len;
  const double widths = workload.padded_dim() + workload.padded_v_dim();
  const double multiplications = rows * std::max<double>(workload.mean_keys, kLanes) * widths;
  // A query's row is also held as float64, twice.
  const double elements = (4 * rows + kv_heads * workload.kv_capacity) * widths;
  if (multiplications <= kMostMultiplications && elements <= kMostElements) return;
  fail("the problem is too large to simulate: it has ", std::setprecision(2), multiplications, " multiplications and ",
       elements, " elements, and the limits are ", kMostMultiplications, " and ", kMostElements,
       "; use fewer heads, sequences or tokens");
}

/// Dense, and `valid(batch)` tokens long.
template <class Valid>
std::vector<uint16_t> normal_values(const Problem& problem, const Strides& strides, int64_t heads, int64_t width,
                                    std::mt19937& random, Valid valid) {
  std::normal_distribution<float> normal;
  const auto narrow = problem.dtype == DType::float16 ? float_to_float16 : float_to_bfloat16;
  std::vector<uint16_t> values(problem.batch() * strides.batch, kNotANumber);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (int64_t token = 0; token < valid(problem.sequences[batch]); ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        uint16_t* row = &values[batch * strides.batch + token * strides.token + head * strides.head];
        std::generate_n(row, width, [&] { return narrow(normal(random)); });
      }
    }
  }
  return values;
}

template <class Data>
BasicTensor<Data> dense(Data* data, DType dtype, const Shape& shape) {
  return {data, dtype, {shape.extents.begin(), shape.extents.begin() + shape.rank}};
}

/// Points `view` at a float32 copy, which spares the reference a conversion for each multiplication.
std::vector<float> widen(Heads& view, const std::vector<uint16_t>& values) {
  std::vector<float> wide(values.size());
  std::transform(values.begin(), values.end(), wide.begin(),
                 view.dtype == DType::float16 ? float16_to_float : bfloat16_to_float);
  view.data = reinterpret_cast<const std::byte*>(wide.data());
  view.dtype = DType::float32;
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

}  // namespace

Trial::Trial(const Problem& problem, const Chip& chip, const Overrides& overrides, uint32_t seed)
    : plan(make_plan(problem, chip, overrides)), kernels(model::kernels_for(plan)), problem_(problem) {
  check_size(plan);
  std::mt19937 random(seed);
  const auto queries = [](const Sequence& sequence) { return sequence.q_len; };
  const auto keys = [](const Sequence& sequence) { return sequence.valid_keys.end; };
  q_ = normal_values(problem, plan.tiling.q, problem.heads, problem.head_dim, random, queries);
  k_ = normal_values(problem, plan.tiling.k, problem.kv_heads, problem.head_dim, random, keys);
  v_ = normal_values(problem, plan.tiling.v, problem.kv_heads, problem.v_head_dim, random, keys);
  Operands exact = operands(exact_, exact_lse_);
  const std::vector<float> k = widen(exact.k, k_);
  const std::vector<float> v = widen(exact.v, v_);
  reference::attend(problem, exact);
}

Operands Trial::operands(std::vector<double>& out, std::vector<float>& lse) const {
  lse.resize(problem_.batch() * problem_.heads * problem_.q_tokens);
  out.resize(lse.size() * problem_.v_head_dim);
  const Layout layout = problem_.layout;
  const auto input = [&](const char* name, const std::vector<uint16_t>& values, const Shape& shape) {
    return heads_view(name, dense<const void>(values.data(), problem_.dtype, shape), layout);
  };
  const Shape out_shape = problem_.out_shape();
  const Shape lse_shape = problem_.lse_shape();
  return {input("q", q_, problem_.q_shape), input("k", k_, problem_.k_shape), input("v", v_, problem_.v_shape),
          output_view("out", dense<void>(out.data(), DType::float64, out_shape), layout, out_shape),
          writable(lse_view("lse", dense<void>(lse.data(), DType::float32, lse_shape), layout, lse_shape))};
}

Outcome Trial::run(const model::Interceptor& interceptor) const {
  std::vector<double> out;
  std::vector<float> lse;
  const Operands bound = operands(out, lse);
  Outcome outcome{model::simulate(plan, problem_, bound, kernels, interceptor)};
  store(outcome.simulation.results, plan, bound);
  measure(outcome, out, exact_, problem_.dtype);
  for (size_t i = 0; i < lse.size(); ++i) {
    const double error = lse[i] == exact_lse_[i] ? 0 : std::abs(lse[i] - exact_lse_[i]) / (1 + std::abs(lse[i]));
    if (error > outcome.lse_error || std::isnan(error)) outcome.lse_error = error;
  }
  return outcome;
}

std::string Trial::to_json(const Outcome& outcome) const {
  const auto& [results, found, statistics] = outcome.simulation;
  std::vector<JsonObject> hazards;
  for (const model::Hazard& hazard : found) {
    hazards.emplace_back().add("kind", name_of(hazard.kind)).add("core", hazard.core).add("pipe", hazard.pipe);
    hazards.back().add("buffer", hazard.buffer).add("source", hazard.source).add("message", hazard.message);
  }
  JsonObject json;
  json.add("version", 1).add("ok", found.empty() && outcome.accurate()).add("hazards", hazards);
  json.add("error", outcome.error).add("tolerance", outcome.tolerance).add("lse_error", outcome.lse_error);
  json.add("instructions", statistics.instructions).add("barriers", statistics.full_barriers);
  json.add("planned_barriers", planned_barriers(plan.tiling)).add("estimated_us", plan.roofline.estimated_us());
  return json.add("verified", kVerification).add("plan", ascend::to_json(plan)).text();
}

}  // namespace fourstroke::ascend
