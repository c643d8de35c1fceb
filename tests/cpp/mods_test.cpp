// MaskMod, ScoreMod, programs and key_mass. The conformance suite and backward_test.cpp also run mods.
#include "support/mods.h"

#include <numeric>

#include "api/backends.h"
#include "fourstroke/fourstroke.h"
#include "support/harness.h"

namespace fourstroke::test {
namespace {

Inputs with_mods(Scenario scenario, std::uint64_t seed) {
  if (seed % 3 != 0) scenario.rules.mask_mod = &banded_mask;
  if (seed % 3 != 1) scenario.rules.score_mod = &wavy_score;
  return make_inputs(scenario, random_storage(scenario, seed));
}

TEST(Mods, MatchTheReferenceAndKeepTheirBitsOnRandomProblems) {
  for (const std::uint64_t seed : seeds(30)) {
    Inputs inputs = with_mods(random_scenario(seed), seed);
    const Result expected = exact(inputs);
    SerialExecutor executors[] = {SerialExecutor(1), SerialExecutor(64)};
    for (const Backend* path : cpu_paths()) {
      SCOPED_TRACE(concat("seed ", seed, " on ", path->info.name));
      inputs.options.executor = &executors[0];
      const Result alone = run(*path, inputs);
      inputs.options.executor = &executors[1];
      EXPECT_TRUE(matches(alone, expected));
      EXPECT_TRUE(same_bits(run(*path, inputs), alone));
    }
  }
}

TEST(Mods, ComeBetweenTheSoftCapAndTheMasks) {
  struct Doubling final : ScoreMod {
    void modify(const ScoreTile& tile, float* scores) override {
      for_each_pair(tile, [&](std::size_t /*row*/, std::size_t /*key*/, int64_t at) { scores[at] *= 2; });
    }
  } doubling;
  Inputs inputs =
      make_inputs({.group = 2, .sequences = {{40, 200}}, .mask = MaskSpec{DType::float32}, .alibi = DType::float32});
  inputs.options.scale = 0.5;
  inputs.options.softcap = 4;
  const Result expected = exact(inputs);
  inputs.options.scale = 0.25;
  inputs.options.softcap = 2;
  inputs.options.score_mod = &doubling;
  for (const KernelChoice& choice : every_kernel()) {
    EXPECT_TRUE(matches(run(*choice.backend, inputs, {{"kernel", choice.kernel}}), expected)) << choice;
  }
  EXPECT_NE(error_of([&] { doubling.differentiate({}, nullptr, nullptr, true); }).find("has no differentiate()"),
            std::string::npos);
}

TEST(Mods, AccumulateForEachVisiblePairExactlyOnce) {
  struct Counting final : ScoreMod {
    void start(int count) override { workers = count; }
    void modify(const ScoreTile& tile, float* /*scores*/) override { EXPECT_LT(tile.worker, workers); }
    void differentiate(const ScoreTile& tile, const float* /*scores*/, float* gradients, bool accumulate) override {
      for_each_pair(tile, [&](std::size_t row, std::size_t key, int64_t at) {
        const bool hidden = tile.bias != nullptr && tile.bias[at] == -kInfinity;
        wrong += hidden != (tile.keys[key] > tile.queries[row]) || (hidden && gradients[at] != 0) ? 1 : 0;
        if (accumulate && !hidden) ++counts.at((tile.heads[row] * 150 + tile.queries[row]) * 150 + tile.keys[key]);
      });
    }
    int workers = 0, wrong = 0;
    std::vector<int> counts = std::vector<int>(std::size_t{3} * 150 * 150);
  };
  for (const int workers : {1, 64}) {
    Inputs inputs = make_inputs({.group = 3, .sequences = {{150, 150}}});
    Counting counting;
    SerialExecutor executor(workers);
    inputs.options = {.causal = true, .executor = &executor, .score_mod = &counting};
    const Result forward(inputs);
    attention(inputs.q, inputs.k, inputs.v, forward.outputs(), inputs.options);
    const Array dq(DType::float32, {1, 150, 3, 32}), dk(DType::float32, {1, 150, 1, 32}), dv(dk.dtype, {1, 150, 1, 32});
    attention_backward(inputs.q, inputs.k, inputs.v, {forward.out, forward.lse, forward.out}, {dq, dk, dv},
                       inputs.options);
    EXPECT_EQ(counting.wrong, 0);
    EXPECT_EQ(std::ranges::count(counting.counts, 1), 3 * 150 * 151 / 2);
  }
}

TEST(Mods, ThatThrowStopTheCallOnAnyThread) {
  struct Throwing final : MaskMod {
    bool mask(const ScoreTile& tile, float* /*bias*/) override {
      if (tile.keys.back() > 1500) throw Error("too far");
      return false;
    }
  } throwing;
  for (const int64_t queries : {1, 100}) {
    Inputs inputs = make_inputs({.kv_heads = 4, .sequences = {{queries, 3000}}});
    inputs.options.mask_mod = &throwing;
    const Result result(inputs);
    EXPECT_EQ(error_of([&] { attention(inputs.q, inputs.k, inputs.v, result.outputs(), inputs.options); }), "too far");
  }
}

TEST(Mods, BelongToARunIfThePlanHadSome) {
  Inputs inputs = make_inputs({.sequences = {{40, 200}}});
  const Result result(inputs);
  const auto run_plan = [&](const Options& options) {
    plan(inputs.q, inputs.k, inputs.v, options)
        .run_with(inputs.q, inputs.k, inputs.v, result.outputs(), {.score_mod = &wavy_score});
  };
  EXPECT_EQ(error_of([&] { run_plan({}); }), "score_mod is given, but the plan was made without one");
  struct Unused final : ScoreMod {
    void modify(const ScoreTile& /*tile*/, float* /*scores*/) override { ADD_FAILURE(); }
  } unused;
  run_plan({.mask_mod = &banded_mask, .score_mod = &unused});
  inputs.options = {.mask_mod = &banded_mask, .score_mod = &wavy_score};
  EXPECT_TRUE(matches(result, exact(inputs)));
}

TEST(Programs, RefuseWhatWouldReadAstray) {
  const Inputs inputs = make_inputs({.sequences = {{5, 20}}});
  const Result result(inputs);
  const Array table = Array(DType::float32, {19}).filled(1);
  const auto error_in = [&](const std::vector<Instruction>& instructions, const Tensor& captured) {
    return error_of([&] {
      const auto mod = make_score_mod(Program(instructions), std::nullopt, std::array{Captured{captured}});
      attention(inputs.q, inputs.k, inputs.v, result.outputs(), {.score_mod = mod.get()});
    });
  };
  const std::pair<std::vector<Instruction>, const char*> cases[] = {
      {{}, "must end with its result"},
      {{{"sine"}}, "no operation 'sine'"},
      {{{"score"}, {"add", {0, 1}}}, "instruction 1 has operand 1"},
      {{{"key"}, {"accumulate", {0, 0}}, {"exp", {1}}}, "has no value"},
      {{{"key"}, {"read", {0}, 1}}, "the place of a captured tensor is 1"},
      {{{"key"}, {"read", {0}}}, "reads outside a tensor"},
      {{{"query"}, {"read", {0}}}, "no error"}};
  for (const auto& [instructions, message] : cases) {
    EXPECT_NE(error_in(instructions, table).find(message), std::string::npos) << error_in(instructions, table);
  }
  EXPECT_NE(error_in({{"score"}}, Tensor(table.data, table.dtype, {5}, {2})).find("stride of 2"), std::string::npos);

  const Array one_block = Array(DType::boolean, {1, 1, 1, 1}).filled(1);
  const auto mask = make_mask_mod(Program(std::array{Instruction{"constant"}}), {}, one_block, {8, 8});
  EXPECT_TRUE(error_of([&] {
                attention(inputs.q, inputs.k, inputs.v, result.outputs(), {.mask_mod = mask.get()});
              }).ends_with("does not cover the call"));
}

/// Kernels and programs may have vectors of different lengths.
TEST(Programs, GiveTheBuiltInSoftCapOnEveryKernel) {
  const Program capping(std::array<Instruction, 5>{{{"score"},
                                                    {"constant", {}, std::bit_cast<int32_t>(2.0F)},
                                                    {"divide", {0, 1}},
                                                    {"tanh", {2}},
                                                    {"multiply", {3, 1}}}});
  const auto mod = make_score_mod(capping, std::nullopt, {});
  Inputs inputs = make_inputs({.kv_heads = 2, .group = 3, .sequences = {{13, 150}}});
  inputs.options.softcap = 2;
  const Result expected = exact(inputs);
  inputs.options = {.score_mod = mod.get()};
  for (const KernelChoice& choice : every_kernel()) {
    EXPECT_TRUE(matches(run(*choice.backend, inputs, {{"kernel", choice.kernel}}), expected)) << choice;
  }
}

Array mass_on(const Backend& backend, const Inputs& inputs, int workers) {
  const Operand k = inputs.operand(Role::k);
  Operands operands{.q = input_view("q", inputs.operand(Role::q), inputs.options.layout),
                    .k = input_view("k", k, kv_layout(inputs.options)),
                    .v = input_view("k", k, kv_layout(inputs.options)),
                    .out = {},
                    .lse = {}};
  const Problem problem =
      make_problem(operands.q, operands.k, operands.v, value_type(inputs.operand(Role::q)), inputs.options, {});
  operands.tables = bind_tables(problem, arguments_of(inputs.options));
  Array mass = Array(DType::float32, {problem.batch(), problem.heads, problem.kv_capacity}, inputs.scramble).filled(0);
  SerialExecutor executor(workers);
  backend.key_mass(problem, operands, writable(exact_view("mass", mass, Shape(mass))), executor);
  return mass;
}

TEST(KeyMass, MatchesTheReferenceAndKeepsItsBitsOnRandomProblems) {
  for (const std::uint64_t seed : seeds(36)) {
    const bool bfloat16 = seed % 4 == 3;
    Scenario scenario = bfloat16 ? random_bfloat16_scenario(2 * seed)
                                 : (seed % 4 == 2 ? random_quantized_scenario(seed) : random_scenario(seed));
    scenario.nan_key = std::nullopt;
    scenario.rules.precision = Precision::exact;
    const Inputs inputs =
        seed % 5 == 0 ? with_mods(scenario, seed) : make_inputs(scenario, random_storage(scenario, seed));
    const Array expected = mass_on(backend_named("reference"), inputs, 1);
    for (const Backend* path : bfloat16 ? bfloat16_paths() : cpu_paths()) {
      SCOPED_TRACE(concat("seed ", seed, " on ", path->info.name));
      const Array alone = mass_on(*path, inputs, 1);
      EXPECT_TRUE(close_to(alone, expected));
      EXPECT_TRUE(same_bits(mass_on(*path, inputs, 64).values(), alone.values()));
    }
  }
}

TEST(KeyMass, OverwritesItsResultAndRefusesOneOfAnotherShape) {
  const Inputs inputs = make_inputs({.group = 2, .sequences = {{300, 1100}}});
  const Array mass(DType::float32, {1, 2, 1100}), wrong(DType::float32, {1, 2, 1099});
  key_mass(inputs.q, inputs.k, mass, {.causal = true});
  const std::vector<double> values = mass.values();
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0), 600, 1e-3);
  EXPECT_EQ(error_of([&] { key_mass(inputs.q, inputs.k, wrong); }),
            "mass has shape [1, 2, 1099]; expected [1, 2, 1100]");
  EXPECT_TRUE(wrong.untouched());
}

}  // namespace
}  // namespace fourstroke::test
