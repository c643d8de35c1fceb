// What is particular to the bfloat16 instructions. The conformance suite and the random problems run on them too.
#include <cmath>
#include <numeric>

#include "cpu/isa.h"
#include "plan/cpu/plan.h"
#include "support/harness.h"

namespace fourstroke::test {
namespace {

const Overrides kOnMatrixUnit{{"kernel", "many_rows"}, {"arithmetic", "bfloat16"}};
const Overrides kInPairs{{"kernel", "few_rows"}, {"arithmetic", "bfloat16"}};

Inputs bfloat16_prefill(int64_t queries, int64_t keys, int64_t width = 32) {
  return make_inputs({DType::bfloat16, 1, 1, width, width, false, {{queries, keys}}});
}

TEST(Bfloat16, IsChosenForEachSequenceWhereItKeepsTheAccuracy) {
  const auto matrix_tasks = [](const Inputs& inputs, const Overrides& overrides = {}, double gain = 2) {
    const cpu::Plan plan = cpu::make_plan(inputs.problem(), {"any", 16, 1, gain}, overrides);
    return std::count_if(plan.tasks.begin(), plan.tasks.end(), [](const auto& task) { return task.bfloat16; });
  };
  Inputs inputs = bfloat16_prefill(64, 64);
  EXPECT_EQ(matrix_tasks(inputs), 1);
  EXPECT_EQ(matrix_tasks(inputs, {}, 0), 0);
  EXPECT_EQ(matrix_tasks(inputs, {{"arithmetic", "float32"}}), 0);
  EXPECT_EQ(matrix_tasks(bfloat16_prefill(200, 64, 8)), 0);
  EXPECT_EQ(matrix_tasks(make_inputs({.dtype = DType::float16, .sequences = {{64, 64}}})), 0);
  const Scenario mixed{DType::bfloat16, 1, 1, 16, 16, false, {{40, 64}, {1, 64}, {64, 64}}};
  EXPECT_EQ(matrix_tasks(make_inputs(mixed, {.layout = Layout::thd})), 1);
  EXPECT_TRUE(error_of([&] { matrix_tasks(inputs, kOnMatrixUnit, 0); }).starts_with("arithmetic is bfloat16"));
  inputs.options = {.dropout_p = 0.5, .seed = 1};
  EXPECT_EQ(matrix_tasks(inputs), 0);
  for (const DType finer : {DType::float16, DType::float32}) {
    inputs.options = {.out_dtype = finer};
    EXPECT_EQ(matrix_tasks(inputs), 0);
    EXPECT_EQ(matrix_tasks(inputs, kOnMatrixUnit), 1);
  }
}

TEST(Bfloat16, TakesQuantizedKeysWhoseScoresStayExactAndAnythingFast) {
  const auto taken = [](DType dtype, std::optional<CodeSpec> codes, Precision precision = Precision::exact) {
    const Inputs inputs = make_inputs(
        {.dtype = dtype, .sequences = {{64, 64}}, .rules = {.precision = precision}, .codes = {{{}, codes, codes}}});
    return cpu::make_plan(inputs.problem(), {"any", 16, 1, 2}, {}).tasks.front().bfloat16;
  };
  for (const Format format : {Format::int8, Format::fp8_e4m3, Format::mxfp8, Format::q8_0, Format::q4_0}) {
    EXPECT_TRUE(taken(DType::bfloat16, CodeSpec{format})) << name_of(format);
    EXPECT_FALSE(taken(DType::float16, CodeSpec{format})) << name_of(format);
    EXPECT_TRUE(taken(DType::float32, CodeSpec{format}, Precision::fast)) << name_of(format);
  }
  EXPECT_TRUE(taken(DType::bfloat16, CodeSpec{.zero_type = DType::int8}));
  for (const CodeSpec& inexact : {CodeSpec{.zero_type = DType::float32}, {.granularity = Granularity::channel}}) {
    EXPECT_FALSE(taken(DType::bfloat16, inexact));
    EXPECT_TRUE(taken(DType::bfloat16, inexact, Precision::fast));
  }
  EXPECT_TRUE(taken(DType::float16, {}, Precision::fast));
}

// Rounding K would show at this scale. Scales on the weights, or few distinct values of V, would show in its rounding.
TEST(Bfloat16, KeepsItsToleranceInEveryFormatWithSharpWeights) {
  for (const Format format : {Format::int8, Format::fp8_e4m3, Format::mxfp8, Format::q8_0, Format::q4_0}) {
    for (const Granularity granularity : {Granularity::token, Granularity::tensor}) {
      const CodeSpec codes{.format = format, .granularity = granularity};
      const Inputs inputs = make_inputs({.dtype = DType::bfloat16,
                                         .head_dim = 72,
                                         .v_head_dim = 40,
                                         .sequences = {{40, 150}},
                                         .rules = {.scale = 0.9},
                                         .codes = {{{}, codes, codes}}});
      const Result expected = exact(inputs);
      for (const Backend* path : bfloat16_paths()) {
        EXPECT_TRUE(matches(run(*path, inputs, kOnMatrixUnit), expected)) << path->info.name << ", " << name_of(format);
      }
    }
  }
}

TEST(Bfloat16, ServesDecodeWhereTheChipSaysSoAndThereAreEnoughOutputs) {
  const auto in_pairs = [](int64_t heads, bool few_rows) {
    const Inputs inputs = make_inputs({DType::bfloat16, heads, 4, 64, 64, false, {{1, 64}}});
    return cpu::make_plan(inputs.problem(), {"any", 16, 1, 2, few_rows}, {}).tasks.front().bfloat16;
  };
  EXPECT_TRUE(in_pairs(4, true));
  EXPECT_FALSE(in_pairs(3, true));
  EXPECT_FALSE(in_pairs(4, false));
}

// Rounding a scaled Q to bfloat16 would show at the larger scale.
TEST(Bfloat16, RoundingPAddsNoMoreThanRoundingTheOutput) {
  Inputs inputs = bfloat16_prefill(48, 700, 64);
  for (const double scale : {0.11, 0.9}) {
    inputs.options.scale = scale;
    const Array expected = exact(inputs).out;
    const auto squared_error = [wanted = expected.values()](const Array& found) {
      const std::vector<double> got = found.values();
      return std::inner_product(got.begin(), got.end(), wanted.begin(), 0.0, std::plus<>(),
                                [](double a, double b) { return (a - b) * (a - b); });
    };
    const double rounding = squared_error(Result(inputs).out.filled([&](const Index& i) { return expected.get(i); }));
    for (const Backend* path : bfloat16_paths()) {
      for (const Overrides& kernel : {kOnMatrixUnit, kInPairs}) {
        const double ratio = std::sqrt(squared_error(run(*path, inputs, kernel).out) / rounding);
        EXPECT_LT(ratio, 1.5) << path->info.name << ", " << scale << ", " << kernel.at("kernel");
      }
    }
  }
}

TEST(Bfloat16, AFlawInVReachesItsColumnOfTheRowsThatSeeItAndNothingElse) {
  for (const double flaw : {double{kInfinity}, double{-kInfinity}, std::nan("")}) {
    Inputs inputs = bfloat16_prefill(70, 150, 40);
    inputs.options = {.causal = true, .window = {.left = 20}};
    for (const Backend* path : bfloat16_paths()) {
      // Both keys of a pair.
      for (const auto& [kernel, key] : {std::pair{kOnMatrixUnit, 101}, {kInPairs, 101}, {kInPairs, 102}}) {
        const Result expected = run(*path, inputs, kernel);
        for (int64_t query = key - 80; query <= key - 60; ++query) expected.out.set({0, query, 0, 33}, flaw);
        const double sound = inputs.v.get({0, key, 0, 33});
        inputs.v.set({0, key, 0, 33}, flaw);
        EXPECT_TRUE(same_bits(run(*path, inputs, kernel), expected)) << path->info.name << ", " << flaw << ", " << key;
        inputs.v.set({0, key, 0, 33}, sound);
      }
    }
  }
}

// Rounding the output hides most differences in the sums, but not where large values cancel.
TEST(Bfloat16, SumsDoNotDependOnWhereATaskBegins) {
  Inputs inputs = bfloat16_prefill(60, 200);
  inputs.q = inputs.q.filled(0);
  inputs.v = inputs.v.filled([&](const Index& i) {
    return i[1] % 4 == 0 ? 0x1p22 : i[1] % 4 == 3 ? -0x1p22 : inputs.v.get(i);
  });
  inputs.options = {.causal = true, .window = {.left = 63}};
  for (const Backend* path : bfloat16_paths()) {
    for (const char* block_kv : {"48", "128"}) {
      Overrides overrides = kOnMatrixUnit;
      overrides["block_kv"] = block_kv;
      const Result whole = run(*path, inputs, overrides);
      overrides["block_q"] = "7";
      EXPECT_TRUE(same_bits(run(*path, inputs, overrides), whole)) << path->info.name << ", " << block_kv;
    }
  }
}

TEST(Bfloat16, ARefusalOfTheTilesIsAnErrorEachTime) {
#ifdef __linux__
  const char* refusal = "Linux does not let";
#else
  const char* refusal = "AMX needs Linux";
#endif
  for (const cpu::Isa& isa : cpu::isas()) {
    if (std::string_view(isa.name) != "amx" || isa.supported) continue;
    for (int attempt = 0; attempt < 2; ++attempt) EXPECT_TRUE(error_of(isa.acquire).starts_with(refusal));
  }
}

TEST(Bfloat16, ReadsSubnormalValuesAsZero) {
  Inputs inputs = bfloat16_prefill(2, 1);
  inputs.v = inputs.v.filled([](const Index& i) { return i[3] == 0 ? 0x1p-127 : 0x1p-126; });
  for (const Backend* path : bfloat16_paths()) {
    const Result result = run(*path, inputs, kOnMatrixUnit);
    EXPECT_EQ(result.out.get({0, 0, 0, 0}), 0) << path->info.name;
    EXPECT_EQ(result.out.get({0, 0, 0, 1}), 0x1p-126) << path->info.name;
  }
}

}  // namespace
}  // namespace fourstroke::test
