// The Hopper kernel on calls with many tasks and tiles, which the shared conformance cases are too small for.
#include "plan/cuda/hopper.h"
#include "devices.h"
#include "support/random.h"

namespace fourstroke::test {
namespace hopper_tests {

using cuda::emulator::Timing;

class Hopper : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_hopper()) GTEST_SKIP() << "the GPU is not sm_90";
  }

  static Result run(const DeviceCall& call) { return call.run({{"kernel", "hopper"}}); }
  static Result run(const Inputs& inputs) { return run(DeviceCall(inputs)); }
  static Inputs inputs_of(const Scenario& scenario, const Storage& storage = {}) {
    return make_inputs(scenario, cuda_subject("hopper").fitted(storage));
  }
  static testing::AssertionResult is_right(const Result& actual, const Result& expected) {
    if (testing::AssertionResult close = each_within(actual.lse, expected.lse, 2e-5); !close) return close << " (lse)";
    return cuda_subject("hopper").conforms(actual, expected);
  }
};

Scenario random_prefill(std::uint64_t seed) {
  Random random(hash(seed, 'h'));
  const auto width = [&] {
    return random.one_in(2) ? random.pick({64, 96, 128, 128, 192, 256}) : 8 * random.between(1, 32);
  };
  Scenario scenario{random.pick({DType::float16, DType::bfloat16}), random.pick({1, 1, 2}),
                    random.pick({1, 1, 2, 3, 4, 6, 8}), width()};
  scenario.v_head_dim = random.one_in(4) ? width() : scenario.head_dim;
  if (scenario.head_dim == 192) scenario.v_head_dim = 128;
  const int64_t batch = random.pick({1, 2, 3});
  const int64_t most_queries = 400 / (batch * scenario.heads()) + 1;
  const auto keys = [&] {
    return random.one_in(3) ? random.pick({0, 1, 80, 128, 129, 176, 352}) : random.between(1, 450);
  };
  const bool ragged = random.one_in(3);
  const int64_t queries = random.between(1, most_queries);
  for (int64_t index = 0; index < batch; ++index) {
    SequenceSpec sequence{ragged ? random.between(0, most_queries) : queries, keys(), 0, 0, random.bits()};
    if (random.one_in(4)) sequence.kv_start = random.between(0, sequence.kv_len);
    if (random.one_in(5)) sequence.shift = random.between(-sequence.kv_len - 2, 40);
    scenario.sequences.push_back(sequence);
  }
  scenario.rules.causal = random.one_in(2);
  if (random.one_in(3)) scenario.rules.window.left = random.between(0, random.pick({20, 300}));
  if (random.one_in(5)) scenario.rules.window.right = random.between(0, random.pick({20, 150}));
  if (random.one_in(5)) scenario.rules.scale = random.pick({0.0, -0.1, 0.15});
  if (random.one_in(5)) scenario.sinks = DType::float32;
  if (random.one_in(4)) scenario.rules.chunk = random.between(1, random.pick({20, 300}));
  if (random.one_in(4)) scenario.rules.softcap = random.pick({0.5, 5.0, 50.0});
  return scenario;
}

TEST_F(Hopper, RandomProblemsMatchTheReference) {
  for (const std::uint64_t seed : seeds(60)) {
    SCOPED_TRACE(concat("seed ", seed));
    const Scenario scenario = random_prefill(seed);
    Storage storage = random_storage(scenario, seed);
    storage.page_size = Random(seed).pick({0, 0, 0, 1, 5, 16, 64, 256});
    const Inputs inputs = inputs_of(scenario, storage);
    const WithSettings settings({static_cast<Timing>(seed % 3), seed});
    EXPECT_NO_THROW(EXPECT_TRUE(is_right(run(inputs), exact(inputs))));
  }
}

TEST_F(Hopper, EveryBuildGivesTheSameBitsUnderEveryTimingWithAndWithoutPages) {
  for (int n = 0; const cuda::hopper::Tiles& tiles : cuda::hopper::kTiles) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      SCOPED_TRACE(concat(tiles.width, " x ", tiles.keys, " in ", name_of(dtype)));
      Scenario scenario{dtype, 1, 1, tiles.width, tiles.v_width, false, {{tiles.rows() + 9, 3 * tiles.keys - 5}}};
      scenario.rules.causal = tiles.keys != 176;
      const Inputs inputs = inputs_of(scenario),
                   paged = inputs_of(scenario, {.page_size = dtype == DType::float16 ? 1 : 24});
      for (const Inputs* either : {&inputs, &paged}) {
        const cuda::hopper::Tiles chosen = cuda::hopper_tiles(either->problem());
        ASSERT_EQ(std::pair(chosen.width, chosen.keys), std::pair(tiles.width, tiles.keys));
      }
      const WithSettings first_timing({static_cast<Timing>(++n % 3), 1});
      const Result first = run(inputs);
      EXPECT_TRUE(is_right(first, exact(inputs)));
      const WithSettings other_timing({static_cast<Timing>((n + 1) % 3), 2});
      EXPECT_TRUE(same_bits(run(paged), first));
    }
  }
}

/// A server's step: prompts and single tokens packed together, with a group that divides no tile. Each block draws
/// many tasks, of one tile and of several.
TEST_F(Hopper, APackedStepOverPages) {
  Scenario scenario{
      DType::bfloat16, 2, 7, 96, 96, false, {{1, 300}, {40, 40}, {1, 0}, {0, 9}, {1, 129, 17}, {3, 20, 3}}};
  scenario.rules.causal = true;
  scenario.rules.softcap = 30;
  const Inputs inputs = inputs_of(scenario, {.layout = Layout::thd, .page_size = 16, .spare_rows = 2});
  EXPECT_EQ(cuda::hopper_tiling(inputs.problem()).heads_per_task, 7);
  EXPECT_TRUE(is_right(run(inputs), exact(inputs)));
}

/// Rows whose scores need the exponential of the cap, or a subtraction before the FMA, make their whole warp branch.
TEST_F(Hopper, ARowDoesNotDependOnTheSizeOfItsNeighbours) {
  for (const bool capped : {false, true}) {
    Scenario scenario{DType::bfloat16, 1, 1, 64, 64, false, {{16, 200}}};
    if (capped) scenario.rules.softcap = 50;
    const Inputs inputs = inputs_of(scenario);
    const Result calm = run(inputs);
    const Array last = inputs.q.slice(1, {15, 16});
    std::ignore = last.filled([&](const Index& i) { return 0x1p40 * last.get(i); });
    const Result wild = run(inputs);
    EXPECT_TRUE(same_bits(wild.out.slice(1, {0, 15}).values(), calm.out.slice(1, {0, 15}).values()));
    EXPECT_TRUE(same_bits(wild.lse.slice(2, {0, 15}).values(), calm.lse.slice(2, {0, 15}).values()));
    EXPECT_TRUE(close_to(wild.out, exact(inputs).out)) << capped;
  }
}

TEST_F(Hopper, TheTestsCanCapTheBlocks) {
  const char* before = std::getenv("FOURSTROKE_TEST_SMS");
  const std::string kept = before != nullptr ? before : "";
  const Inputs inputs = inputs_of({DType::float16, 5, 1, 8, 8, false, {{3, 9}}});
  const DeviceCall device(inputs);
  setenv("FOURSTROKE_TEST_SMS", "2", 1);
  const Call call(make_problem(device.q, device.k, device.v, {}), cuda_backend(), executor_of({}),
                  {{"kernel", "hopper"}});
  EXPECT_NE(call.plan().to_json(call.problem()).find(R"("tasks": 5, "cores_used": 2)"), std::string::npos);
  EXPECT_TRUE(is_right(run(device), exact(inputs)));
  kept.empty() ? unsetenv("FOURSTROKE_TEST_SMS") : setenv("FOURSTROKE_TEST_SMS", kept.c_str(), 1);
}

/// No key is seen by all rows, and the first row's keys end more than a tile before the last row's.
TEST_F(Hopper, ANarrowWindowEndsInEveryTileOfATallTask) {
  for (const cuda::hopper::Tiles& tiles : {cuda::hopper::kTiles[0], std::end(cuda::hopper::kTiles)[-1]}) {
    Scenario scenario{DType::float16, 1, 1, tiles.width, 8, false, {{tiles.rows(), tiles.rows() + 20}}};
    scenario.rules.causal = true;
    scenario.rules.window.left = 10;
    const Inputs inputs = inputs_of(scenario);
    EXPECT_TRUE(is_right(run(inputs), exact(inputs))) << tiles.width;
  }
}

TEST_F(Hopper, ChunksBeginAndEndAnywhereInATile) {
  for (const int64_t chunk : {1, 37, 300}) {
    Scenario scenario{DType::float16, 1, 1, 64, 8, false, {{200, 650}, {200, 150}}};
    scenario.rules.chunk = chunk;
    const Inputs inputs = inputs_of(scenario);
    EXPECT_TRUE(is_right(run(inputs), exact(inputs))) << chunk;
  }
}

/// One task's C2 runs beside the next one's C1, in the same registers and the same box of Q.
TEST_F(Hopper, ANanStaysInItsOwnSequence) {
  Scenario scenario{DType::float16, 1, 1, 64, 64, false, {}};
  for (std::uint64_t seed = 0; seed < 8; ++seed) scenario.sequences.push_back({5, 9, 0, 0, seed});
  const Inputs clean = inputs_of(scenario, {.layout = Layout::thd});
  Inputs spoiled = inputs_of(scenario, {.layout = Layout::thd});
  for (int64_t odd = 1; odd < 8; odd += 2) {
    std::ignore = spoiled.q.slice(0, {5 * odd, 5 * odd + 5}).filled(NAN);
    std::ignore = spoiled.k.slice(0, {9 * odd, 9 * odd + 9}).filled(NAN);
    std::ignore = spoiled.v.slice(0, {9 * odd, 9 * odd + 9}).filled(NAN);
  }
  const Result expected = run(clean);
  const Result actual = run(spoiled);
  for (int64_t even = 0; even < 8; even += 2) {
    EXPECT_TRUE(same_bits(actual.sequence(even), expected.sequence(even))) << even;
    EXPECT_TRUE(std::isnan(actual.sequence(even + 1)[0]));
  }
}

/// The emulator, or compute-sanitizer, is what would object.
TEST_F(Hopper, AnyLengthsAndPageIdsStayWithinTheTensors) {
  for (const std::uint64_t seed : seeds(40)) {
    Random random(seed);
    Scenario scenario{DType::float16, 1, 2, 16, 16, false, {{7, 70, 1, 1}, {7, 30}, {7, 90}}};
    scenario.rules.causal = random.one_in(2);
    const DeviceCall call(inputs_of(scenario, {.layout = random.pick({Layout::bshd, Layout::thd, Layout::thd}),
                                               .page_size = random.pick({0, 16}),
                                               .spare_keys = random.pick({0, 5}),
                                               .index_type = random.pick({DType::int32, DType::int64})}));
    call.spoil_lengths(seed);
    EXPECT_NO_THROW(run(call)) << "seed " << seed;
  }
}

TEST_F(Hopper, TakesStridesInWholeVectorsAndNamesOthers) {
  const Scenario scenario{DType::bfloat16, 1, 2, 72, 72, false, {{20, 30}, {20, 30}}};
  Inputs inputs = inputs_of(scenario);
  const Inputs whole = inputs;
  inputs.q = whole.q.slice(3, {8, 48});
  inputs.k = whole.k.slice(3, {16, 56});
  EXPECT_TRUE(is_right(run(inputs), exact(inputs)));

  // No tensor map has these strides, and the twin of the TMA would refuse them.
  for (Array Inputs::*which : {&Inputs::q, &Inputs::k, &Inputs::v}) {
    for (int axis = 0; axis < 3; ++axis) {
      Inputs changed = whole;
      Array& array = changed.*which;
      if (axis == 1) array.data = array.at({0, array.shape[1] - 1});
      array.strides[axis] *= axis == 1 ? -1 : 0;
      EXPECT_TRUE(is_right(run(changed), exact(changed))) << axis;
    }
  }

  const auto error_with = [&](Array Inputs::*which, int axis, int64_t stride) {
    Inputs changed = whole;
    (changed.*which).strides[axis] = stride;
    return error_of([&] { run(changed); });
  };
  EXPECT_EQ(error_with(&Inputs::q, 2, 68).find("q has rows that are not dense and aligned"), 0);
  EXPECT_EQ(error_with(&Inputs::v, 3, 0).find("v has rows that are not dense and aligned"), 0);
}

TEST_F(Hopper, IsChosenOnlyOnRequestAndRefusesByName) {
  Scenario scenario{DType::float16, 1, 12, 128, 128, false, {{64, 64}}};
  const auto plan_for = [&](int chip, const Overrides& overrides) {
    return cuda::make_plan(make_inputs(scenario).problem(), cuda::chips()[chip], overrides);
  };
  const auto expect_refusal = [&](const char* cause, int chip, Overrides overrides = {}) {
    overrides["kernel"] = "hopper";
    const std::string message = error_of([&] { plan_for(chip, overrides); });
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  };
  EXPECT_STREQ(plan_for(0, {}).entry->name, "prefill");
  EXPECT_EQ(plan_for(0, {{"kernel", "hopper"}}).tiling.heads_per_task, 4);
  expect_refusal("needs sm_90", 1);
  expect_refusal("heads_per_task is 3", 0, {{"heads_per_task", "3"}});
  expect_refusal("kv_splits", 0, {{"kv_splits", "2"}});
  scenario.v_head_dim = 100;
  expect_refusal("a head width is 100", 0);
  scenario.alibi = DType::float32;
  expect_refusal("alibi_slopes", 0);
}

/// The parameter is the page size, and so chooses the producer.
class HopperPlantedFault : public Hopper, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    if (on_a_gpu()) GTEST_SKIP() << "only the emulator can plant a fault";
  }

  /// Whether one of a few schedules ends in a fault or a wrong result.
  [[nodiscard]] bool is_caught(const char* fault, int occurrence, int schedules = 60) const {
    for (int seed = 0; seed < schedules; ++seed) {
      const WithSettings settings(
          {static_cast<Timing>((seed + 1) % 3), static_cast<std::uint64_t>(seed), fault, occurrence});
      try {
        if (!is_right(run(inputs_), expected_)) return true;
      } catch (const cuda::emulator::Fault&) {
        return true;
      }
    }
    return false;
  }

  /// A full one and an empty one for each of 4 tasks, 2 tiles of K, 2 of V, and 2 consumers' Q.
  static constexpr int kBarriers = 20;

 private:
  /// Tasks of one tile each, with which the producer gets furthest ahead. One block goes three times round every ring.
  Inputs inputs_ = inputs_of({DType::float16, 15, 1, 72, 8, false, {{70, 9}}}, {.page_size = GetParam()});
  Result expected_ = exact(inputs_);
};

INSTANTIATE_TEST_SUITE_P(, HopperPlantedFault, testing::Values(0, 4));

TEST_P(HopperPlantedFault, NoneIsNotCaught) { EXPECT_FALSE(is_caught("none", -1, 3)); }

TEST_P(HopperPlantedFault, EachDroppedMbarrierIsCaught) {
  for (int barrier = 0; barrier < kBarriers; ++barrier) EXPECT_TRUE(is_caught("dropped mbarrier", barrier)) << barrier;
}

TEST_P(HopperPlantedFault, EachWrongPhaseIsCaught) {
  for (int barrier = 0; barrier < kBarriers; ++barrier) EXPECT_TRUE(is_caught("wrong phase", barrier)) << barrier;
}

TEST_P(HopperPlantedFault, EachDroppedFenceCommitAndWaitIsCaught) {
  // A consumer's first four products are C1, C1, C2 and C1.
  for (const char* fault : {"dropped wgmma fence", "dropped commit", "wrong wait count",
                            GetParam() == 0 ? "too few bytes" : "wrong copy count"}) {
    for (int occurrence = 0; occurrence < 4; ++occurrence)
      EXPECT_TRUE(is_caught(fault, occurrence)) << fault << occurrence;
  }
  // The first follows mbarrier.init. With pages, each of the others follows a copy.
  EXPECT_TRUE(is_caught("dropped proxy fence", GetParam() == 0 ? 0 : 2));
  EXPECT_TRUE(is_caught("dropped barrier", 0));
}

}  // namespace hopper_tests
}  // namespace fourstroke::test
