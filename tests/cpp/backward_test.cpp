// Gradients and dropout.
#include "fourstroke/backward.h"

#include "api/backends.h"
#include "api/call.h"
#include "support/harness.h"
#include "support/mods.h"
#include "support/random.h"

namespace fourstroke::test {
namespace {

Array shaped_like(const Tensor& tensor, DType dtype, std::uint64_t scramble) {
  return {dtype, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}, scramble};
}

Array noise_like(const Tensor& tensor, std::uint64_t seed) {
  return normal_array(tensor.dtype, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}, seed);
}

/// dQ, dK and dV, then those of the mask and the sinks if there are any.
std::vector<Array> gradients_on(const Backend& backend, const Inputs& inputs, bool with_mask, bool with_out = true) {
  const Result forward = run(backend, inputs);
  const Array d_out = with_out ? noise_like(forward.out, 1) : noise_like(forward.out, 1).filled(0);
  const Array d_lse = noise_like(forward.lse, 2);
  std::vector<Array> arrays;
  const auto add = [&](const Tensor& input, DType dtype) -> MutableTensor {
    return arrays.emplace_back(shaped_like(input, dtype, inputs.scramble));
  };
  const Options& options = inputs.options;
  Gradients gradients{add(inputs.q, inputs.q.dtype), add(inputs.k, inputs.k.dtype), add(inputs.v, inputs.v.dtype)};
  if (with_mask && options.mask && is_float(options.mask->dtype)) gradients.mask = add(*options.mask, DType::float32);
  if (options.sinks) gradients.sinks = add(*options.sinks, DType::float32);
  const BackwardOperands operands =
      bind_backward(forward.problem, inputs.q, inputs.k, inputs.v, {forward.out, forward.lse, d_out, d_lse}, gradients,
                    arguments_of(options));
  const BackwardCall call(forward.problem, backend, options, gradients.mask.has_value());
  const GuardedBytes workspace(static_cast<int64_t>(call.plan().workspace_bytes()));
  call.run(operands, executor_of(options), workspace.bytes);
  return arrays;
}

/// A gradient is a difference of terms of about `term`, and may be 0 where they are not: both sizes count.
testing::AssertionResult gradient_matches(const Array& actual, const Array& expected, DType dtype, double term) {
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  double error = 0;
  double norm = 0;
  for (std::size_t n = 0; n < got.size(); ++n) {
    error += (got[n] - wanted[n]) * (got[n] - wanted[n]);
    norm += wanted[n] * wanted[n] + term * term;
  }
  const double tolerance = dtype == DType::float32 ? 1e-5 : dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
  if (error <= tolerance * tolerance * norm && actual.gaps_untouched()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "relative error " << std::sqrt(error / norm);
}

Inputs differentiable_inputs(std::uint64_t seed) {
  Scenario scenario = random_scenario(seed);
  scenario.indices = scenario.nan_key = std::nullopt;
  if (seed % 3 == 0) {
    scenario.rules.dropout_p = 0.25;
    scenario.rules.seed = seed;
  }
  if (seed % 5 == 1) scenario.rules.mask_mod = &banded_mask;
  if (seed % 4 == 1) scenario.rules.score_mod = &wavy_score;
  Storage storage = random_storage(scenario, seed);
  storage.page_size = 0;
  return make_inputs(scenario, storage);
}

/// The `term` for each element of the gradient at this place in the list of gradients_on().
double term_of(const Problem& problem, std::size_t place, const Array& gradient) {
  // Each row has a dP of about this size for each key, and spreads weights that add up to 1 over them.
  const double d_weight = std::sqrt(static_cast<double>(problem.v_head_dim));
  const double scaled = std::max(std::abs(problem.scale), 0.1) * d_weight;
  if (place < 3) return scaled / 10;
  const auto tokens = static_cast<double>(problem.q_tokens);
  // A sink's gradient adds up a term from every row.
  if (place > 3 || !problem.mask || !is_float(problem.mask.dtype)) return scaled * std::sqrt(tokens);
  // The mask's elements share the terms of all rows, however it is broadcast.
  const double rows =
      tokens * static_cast<double>(problem.heads * (problem.layout == Layout::thd ? 1 : problem.batch()));
  return d_weight / 10 * std::sqrt(rows / std::max(static_cast<double>(gradient.values().size()), 1.0));
}

TEST(Backward, MatchesTheReference) {
  for (const std::uint64_t seed : seeds(80)) {
    const Inputs inputs = differentiable_inputs(seed);
    const Problem problem = inputs.problem();
    const std::vector<Array> expected = gradients_on(backend_named("reference"), inputs, true);
    for (const Backend* path : cpu_paths()) {
      const std::vector<Array> actual = gradients_on(*path, inputs, true);
      for (std::size_t n = 0; n < actual.size(); ++n) {
        EXPECT_TRUE(gradient_matches(actual[n], expected[n], problem.dtype, term_of(problem, n, expected[n])))
            << "gradient " << n << ", seed " << seed << " on " << path->info.name;
      }
    }
  }
}

TEST(Backward, KeepsItsBitsWithAnyNumberOfWorkers) {
  for (const std::uint64_t seed : seeds(30)) {
    Inputs inputs = differentiable_inputs(seed);
    SerialExecutor one(1);
    SerialExecutor many(64);
    for (const Backend* path : cpu_paths()) {
      inputs.options.executor = &one;
      const std::vector<Array> alone = gradients_on(*path, inputs, seed % 4 == 0);
      inputs.options.executor = &many;
      const std::vector<Array> shared = gradients_on(*path, inputs, seed % 4 == 0);
      for (std::size_t n = 0; n < alone.size(); ++n) {
        EXPECT_TRUE(same_bits(shared[n].values(), alone[n].values())) << "gradient " << n << ", seed " << seed;
      }
    }
  }
}

TEST(Backward, MatchesTheReferenceAndKeepsItsBitsOnBfloat16Instructions) {
  for (const std::uint64_t seed : seeds(16)) {
    Scenario scenario = random_bfloat16_scenario(2 * seed);
    if (seed % 5 == 1) scenario.rules.mask_mod = &banded_mask;
    if (seed % 4 == 1) scenario.rules.score_mod = &wavy_score;
    scenario.indices = scenario.nan_key = std::nullopt;
    Storage storage = random_storage(scenario, seed);
    storage.page_size = 0;
    Inputs inputs = make_inputs(scenario, storage);
    const Problem problem = inputs.problem();
    const std::vector<Array> expected = gradients_on(backend_named("reference"), inputs, true);
    SerialExecutor executors[] = {SerialExecutor(1), SerialExecutor(64)};
    for (const Backend* path : bfloat16_paths()) {
      SCOPED_TRACE(concat("seed ", seed, " on ", path->info.name));
      EXPECT_NE(BackwardCall(problem, *path, inputs.options, false).plan().to_json().find("bfloat16"),
                std::string::npos);
      inputs.options.executor = &executors[0];
      const std::vector<Array> alone = gradients_on(*path, inputs, true);
      inputs.options.executor = &executors[1];
      const std::vector<Array> shared = gradients_on(*path, inputs, true);
      for (std::size_t n = 0; n < alone.size(); ++n) {
        EXPECT_TRUE(gradient_matches(alone[n], expected[n], DType::bfloat16, term_of(problem, n, expected[n]))) << n;
        EXPECT_TRUE(same_bits(shared[n].values(), alone[n].values())) << n;
      }
    }
  }
}

TEST(Backward, ANanInAHiddenKeyStaysOutOnBfloat16Instructions) {
  Inputs inputs = make_inputs({DType::bfloat16, 1, 1, 32, 32, false, {{64, 64}}});
  inputs.options.causal = true;
  auto* last_key = static_cast<std::uint16_t*>(const_cast<void*>(inputs.k.data)) + 63 * inputs.k.strides[1];
  *last_key = 0x7FC0;
  for (const Backend* path : bfloat16_paths()) {
    const std::vector<double> dq = gradients_on(*path, inputs, false)[0].values();
    EXPECT_EQ(std::find_if(dq.begin(), dq.end(), [](double x) { return std::isnan(x); }) - dq.begin(), 63 * 32);
  }
}

TEST(Backward, AMaskThatHeadsAndSequencesShareKeepsItsBitsWithManyWorkers) {
  Inputs inputs = make_inputs({.kv_heads = 2,
                               .group = 3,
                               .sequences = {{70, 90}, {70, 90}},
                               .mask = MaskSpec{.dtype = DType::float32, .broadcast = {true, true}}});
  SerialExecutor one(1);
  SerialExecutor many(16);
  inputs.options.executor = &one;
  const std::vector<Array> alone = gradients_on(*cpu_paths().front(), inputs, true);
  inputs.options.executor = &many;
  const std::vector<Array> shared = gradients_on(*cpu_paths().front(), inputs, true);
  for (std::size_t n = 0; n < 4; ++n) EXPECT_TRUE(same_bits(shared.at(n).values(), alone.at(n).values())) << n;
}

TEST(Backward, ARowMaskedWithTheLeastFloatSpreadsItsGradientEvenly) {
  Inputs inputs = make_inputs({.head_dim = 1, .v_head_dim = 1, .sequences = {{.q_len = 1, .kv_len = 100}}});
  inputs.options.mask = inputs.hold(Array(DType::float32, {100}).filled(std::numeric_limits<float>::lowest()));
  const double d_out = noise_like(inputs.q, 1).values()[0];
  for (const Backend* path : cpu_paths()) {
    for (const double dv : gradients_on(*path, inputs, false)[2].values()) EXPECT_NEAR(dv, d_out / 100, 1e-8);
  }
}

TEST(Backward, RowsAndKeysThatMeetNothingGetExactZeros) {
  // Keys without queries, then more causal queries than keys, between packed rows that belong to no sequence.
  const Inputs inputs =
      make_inputs({.sequences = {{0, 5}, {3, 2}}, .rules = {.causal = true}}, {.layout = Layout::thd, .spare_rows = 1});
  const auto is_zero = [](const Array& gradient, Range tokens) {
    return gradient.slice(0, tokens).values() == std::vector<double>(32 * tokens.size());
  };
  for (const Backend* path : cpu_paths()) {
    const std::vector<Array> gradients = gradients_on(*path, inputs, false);
    EXPECT_TRUE(is_zero(gradients[0], {0, 2}) && !is_zero(gradients[0], {3, 4}) && is_zero(gradients[0], {4, 5}));
    for (const Array& keys : {gradients[1], gradients[2]}) {
      EXPECT_TRUE(is_zero(keys, {0, 6}) && !is_zero(keys, {6, 7}) && is_zero(keys, {8, 9})) << path->info.name;
    }
  }
}

TEST(Backward, ALossOfTheLseAloneMovesQAndKButNotV) {
  const auto column = [](const std::vector<double>& values) {
    return array_of(DType::float32, {1, std::ssize(values), 1, 1}, values);
  };
  const Inputs inputs{column({2}), column({3, 3}), column({5, 7})};
  const double d_lse = normal_array(DType::float32, {1, 1, 1}, 2).values()[0];
  for (const Backend* path : cpu_paths()) {
    const std::vector<Array> gradients = gradients_on(*path, inputs, false, false);
    EXPECT_NEAR(gradients[0].values()[0], 3 * d_lse, 1e-5);
    for (const double dk : gradients[1].values()) EXPECT_NEAR(dk, d_lse, 1e-5);
    EXPECT_EQ(gradients[2].values(), std::vector<double>(2));
  }
}

TEST(Backward, EveryTensorOfBothPassesMayReachBeyond32Bits) {
  constexpr int64_t kFar = (int64_t{1} << 31) + 4096;
  const auto results = [](std::optional<int> far_axis) {
    std::vector<std::shared_ptr<std::byte>> spaces;
    const auto placed = [&](DType dtype, const std::vector<int64_t>& extents) {
      Array compact = normal_array(dtype, extents, spaces.size());
      const int64_t gap = far_axis ? kFar * size_of(dtype) : 0;
      std::byte* first = spaces.emplace_back(reserve(gap + 4096)).get();
      if (!far_axis) return compact;
      for (const int64_t offset : {int64_t{0}, gap}) allow(first + offset, 4096);
      Array spread = compact;
      spread.data = first;
      spread.strides[*far_axis] = kFar;
      return spread.filled([&](const Index& i) { return compact.get(i); });
    };
    std::array<Array, 8> rows;
    for (Array& array : rows) array = placed(DType::bfloat16, {2, 2, 2, 8});
    const auto& [q, k, v, d_out, out, dq, dk, dv] = rows;
    const Array lse = placed(DType::float32, {2, 2, 2});
    const Array mask = placed(DType::bfloat16, {2, 2, 2, 2});
    const Array d_mask = placed(DType::float32, {2, 2, 2, 2});
    attention(q, k, v, {out, lse}, {.mask = mask});
    attention_backward(q, k, v, {out, lse, d_out}, {dq, dk, dv, d_mask}, {.mask = mask});
    return std::array{out.values(), lse.values(), dq.values(), dk.values(), dv.values(), d_mask.values()};
  };
  for (const int axis : {0, 1, 2}) EXPECT_EQ(results(axis), results({})) << "axis " << axis;
}

TEST(Backward, RefusesPagesBeforeWriting) {
  const Inputs inputs = make_inputs({.sequences = {{.q_len = 2, .kv_len = 8}}}, {.page_size = 4});
  const Result forward = run(backend_named("auto"), inputs);
  const Array dq = shaped_like(inputs.q, DType::float32, 0);
  const Gradients gradients{dq, shaped_like(inputs.k, DType::float32, 0), shaped_like(inputs.v, DType::float32, 0)};
  EXPECT_EQ(error_of([&] {
              attention_backward(inputs.q, inputs.k, inputs.v, {forward.out, forward.lse, forward.out}, gradients,
                                 inputs.options);
            }),
            concat("the backward pass of backend '", backend_named("auto").info.name, "' does not take block_table"));
  EXPECT_TRUE(dq.untouched());
}

TEST(Dropout, EveryKernelDropsWhatTheReferenceDrops) {
  for (const std::uint64_t seed : seeds(30)) {
    const Inputs inputs = differentiable_inputs(3 * seed);
    const Result expected = exact(inputs);
    for (const Backend* path : cpu_paths()) {
      EXPECT_TRUE(matches(run(*path, inputs, random_overrides(seed)), expected)) << "seed " << seed;
    }
  }
}

TEST(Dropout, KeepsTheRightShareWithoutPatterns) {
  const Dropout dropout{0.3};
  const auto kept = [&](int64_t head, int64_t query, std::uint32_t key) {
    return Dropout::stream(7, 0, head, query).draw(key) >= dropout.threshold() ? 0.3 : -0.7;
  };
  constexpr int kSide = 300;
  std::array<double, 4> sums{};
  for (int query = 0; query < kSide; ++query) {
    for (std::uint32_t key = 0; key < kSide; ++key) {
      const double here = kept(0, query, key);
      sums[0] += here;
      sums[1] += here * kept(0, query, key + 1);
      sums[2] += here * kept(0, query + 1, key);
      sums[3] += here * kept(1, query, key);
    }
  }
  // Four standard deviations of the mean, and of the covariances with each neighbour.
  EXPECT_NEAR(sums[0], 0, 4 * kSide * std::sqrt(0.21));
  for (int n = 1; n < 4; ++n) EXPECT_NEAR(sums[n], 0, 4 * kSide * 0.21);
}

}  // namespace
}  // namespace fourstroke::test
