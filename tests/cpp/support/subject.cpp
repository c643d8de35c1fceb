#include "support/subject.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <set>
#include <utility>

#include "api/backends.h"
#include "api/call.h"
#include "core/memory.h"

namespace fourstroke::test {
namespace {

/// Relative to the exact result, for one rounding to E4M3 or coarse int8.
constexpr double kEightBitError = 4e-2;
/// From here on a value rounds to infinity. The scales of a quantized V, or dropout, can take a result that far.
constexpr double kFloat16Overflow = 65520;

testing::AssertionResult l2_within(const Array& actual, const Array& expected, double limit) {
  if (testing::AssertionResult special = each_within(actual, expected, kInfinity); !special) return special;
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  double error = 0;
  double norm = 0;
  for (std::size_t n = 0; n < got.size(); ++n) {
    if (!std::isfinite(wanted[n])) continue;
    error += (got[n] - wanted[n]) * (got[n] - wanted[n]);
    norm += wanted[n] * wanted[n];
  }
  if (error <= limit * limit * norm) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << std::sqrt(error / norm) << "; expected " << limit;
}

testing::AssertionResult values_conform(const Subject& subject, const Result& actual, const Result& expected) {
  const Problem& problem = actual.problem;
  const bool rounds_weights = actual.has_8_bit_weights();
  if (problem.out_format) return l2_within(actual.out, expected.out, (rounds_weights ? 1.5 : 1) * kEightBitError);
  if (rounds_weights) return l2_within(actual.out, expected.out, kEightBitError);
  // Matrix units take dequantized K and V in 16 bits, which is one more rounding of each.
  if (problem.quantized()) return l2_within(actual.out, expected.out, last_place(problem.dtype));
  testing::AssertionResult close = close_to(actual.out, expected.out);
  if (close || subject.on_cpu()) return close;
  // A few values may all round luckily, while the weights behind them did not.
  const std::vector<double> values = expected.out.values();
  const bool few = std::set(values.begin(), values.end()).size() < 256;
  return few ? each_within(actual.out, expected.out, last_place(problem.dtype)) : close;
}

}  // namespace

Storage Subject::fitted(Storage storage) const {
  if (!any_strides) storage.scramble = 0;
  if (!keeps_cpu_promises()) storage.poison_hidden = false;
  return storage;
}

std::string Subject::refusal(const Inputs& inputs, Overrides more) const {
  more.insert(overrides.begin(), overrides.end());
  Problem problem = inputs.problem();
  try {
    const Call call(std::move(problem), *backend, executor_of(inputs.options), more);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

Result Subject::run(const Inputs& inputs, Overrides more, bool with_lse) const {
  more.insert(overrides.begin(), overrides.end());
  if (run_on_device != nullptr) return run_on_device(inputs, more, with_lse);
  Result result = blank_result(inputs);
  run_into(result, inputs, std::move(more), with_lse);
  EXPECT_TRUE(result.out.gaps_untouched() && result.lse.gaps_untouched());
  return result;
}

Result Subject::blank_result(const Inputs& inputs) {
  return Result(inputs, inputs.options.out_format ? std::optional(DType::float32) : std::nullopt);
}

void Subject::run_into(Result& result, const Inputs& inputs, Overrides more, bool with_lse) const {
  more.insert(overrides.begin(), overrides.end());
  const std::optional<Format> format = inputs.options.out_format;
  Outputs outputs = result.outputs();
  if (!with_lse) outputs.lse.reset();
  Quantized codes;
  if (format) {
    codes = describe_quantized(Shape(result.out), result.problem.dtype, {*format}, Role::q, inputs.options.layout);
    allocate(codes);
    outputs.out = std::bit_cast<MutableTensor>(codes.data);
    if (codes.scales) outputs.scales = std::bit_cast<MutableTensor>(*codes.scales);
  }
  const Call call(result.problem, *backend, executor_of(inputs.options), more);
  result.note_arithmetic(*backend, call);
  const GuardedBytes workspace(static_cast<int64_t>(call.plan().workspace_bytes()));
  call.run(inputs.bound(call.problem(), outputs), executor_of(inputs.options), workspace.bytes);
  if (format) dequantize(codes, result.out);
}

testing::AssertionResult Subject::conforms(const Result& actual, const Result& expected) const {
  Result judged = actual;
  if (judged.lse.untouched()) judged.lse = expected.lse;
  if (on_cpu() && !actual.problem.out_format) return matches(judged, expected);
  if (testing::AssertionResult values = values_conform(*this, actual, expected); !values) return values;
  const bool rounds_keys = !on_cpu() && actual.problem.k_encoding.format && !actual.problem.q_encoding.format;
  return each_within(judged.lse, expected.lse, rounds_keys ? 4 * last_place(actual.problem.dtype) : 1e-4)
         << " (the lse)";
}

std::ostream& operator<<(std::ostream& stream, const Subject& subject) {
  std::string name = subject.backend->info.name;
  for (const auto& entry : subject.overrides) name.append("_").append(entry.second);
  std::replace_if(
      name.begin(), name.end(), [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return stream << name;
}

bool stands_for_its_family(const Backend& backend) {
  const std::string& name = backend.info.name;
  if (name.starts_with("cpu:")) return name == "cpu:portable";
  return !name.starts_with("ascend") || name == "ascend-model:910b2" || name == "ascend-model:950pr";
}

std::vector<Subject> table_subjects() {
  std::vector<Subject> all;
  for (const KernelChoice& choice : every_kernel()) all.push_back({choice.backend, {{"kernel", choice.kernel}}});
  // Under another target these may refuse what their instructions do not take, so that every case runs on them.
  static std::list<Backend> matrix_units;
  for (const Backend* path : bfloat16_paths()) {
    matrix_units.emplace_back(*path).target = "matrix unit";
    all.push_back({&matrix_units.back(), {{"kernel", "many_rows"}, {"arithmetic", "bfloat16"}}});
    if (path->info.name.starts_with("cpu:avx512_bf16")) {
      all.push_back({&matrix_units.back(), {{"kernel", "few_rows"}, {"arithmetic", "bfloat16"}}});
    }
  }
  for (const Backend& backend : backends()) {
    if (backend.info.name.starts_with("cpu:") || backend.info.name.starts_with("cuda")) continue;
    if (backend.info.unavailable.empty() && stands_for_its_family(backend)) all.push_back({&backend});
  }
  return all;
}

Result exact_values(Inputs inputs) {
  const std::optional<Format> format = std::exchange(inputs.options.out_format, std::nullopt);
  Result result = exact(inputs);
  std::vector<double> values = result.out.values();
  if (!format || values.empty()) return result;
  // int8 has no NaN, so it marks the whole row by its scale.
  const int64_t together = format == Format::int8 ? result.problem.v_head_dim : 1;
  for (auto first = values.begin(); first != values.end(); first += together) {
    if (!std::all_of(first, first + together, [](double value) { return std::isfinite(value); })) {
      std::fill_n(first, together, std::nan(""));
    }
  }
  result.out = result.out.filled([next = values.begin()](const Index&) mutable { return *next++; });
  return result;
}

testing::AssertionResult each_within(const Array& actual, const Array& expected, double limit) {
  return each_within(actual, expected, std::vector(expected.values().size(), limit));
}

testing::AssertionResult each_within(const Array& actual, const Array& expected, const std::vector<double>& limits) {
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  for (std::size_t n = 0; n < wanted.size(); ++n) {
    const bool finite = std::isfinite(got[n]) && std::isfinite(wanted[n]);
    if (finite ? std::abs(got[n] - wanted[n]) <= limits[n] : bool(same_bits({got[n]}, {wanted[n]}))) continue;
    const double reach = std::abs(wanted[n]) + (std::isfinite(limits[n]) ? limits[n] : 0);
    if (actual.dtype == DType::float16 && reach >= kFloat16Overflow && got[n] == wanted[n] * kInfinity) continue;
    return testing::AssertionFailure() << "element " << n << " is " << got[n] << "; expected " << wanted[n]
                                       << " within " << limits[n];
  }
  return testing::AssertionSuccess();
}

double last_place(DType dtype) {
  return dtype == DType::float16 ? 0x1p-10 : dtype == DType::bfloat16 ? 0x1p-7 : 0x1p-23;
}

}  // namespace fourstroke::test
