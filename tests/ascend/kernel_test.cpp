// The shipped kernel on the model: right values and no hazard.
#include "cases.h"

namespace fourstroke::ascend {
namespace {

/// Chip, hand-off, place of O_acc, stages, PRELOAD_N.
using Pipeline = std::tuple<std::pair<std::string, std::string>, std::string, int, int>;

class EveryPipeline : public testing::TestWithParam<Pipeline> {
 protected:
  static Case with_pipeline(Case setup) {
    const auto& [route, o_acc, stages, preload] = GetParam();
    setup.chip = route.first;
    setup.set.insert(
        {{"handoff", route.second}, {"o_acc", o_acc}, {"stages", concat(stages)}, {"preload", concat(preload)}});
    return setup;
  }
};

INSTANTIATE_TEST_SUITE_P(Ascend, EveryPipeline,
                         testing::Combine(testing::Values(std::pair("910b2", "gm"), std::pair("950pr", "chip"),
                                                          std::pair("950pr", "gm"), std::pair("950dt", "chip")),
                                          testing::Values("ub", "gm"), testing::Values(2, 3),
                                          testing::Values(1, 2, 3)));

TEST_P(EveryPipeline, ManyRowsAndManyTilesAloneAndTogether) {
  const Overrides set{{"block_kv", "64"}, {"block_q", "20"}};
  expect_clean(with_pipeline({.q_len = 20, .kv_len = 50, .set = set}));
  expect_clean(with_pipeline({.q_len = 8, .kv_len = 300, .set = set}));
  expect_clean(with_pipeline({.q_len = 20, .kv_len = 300, .set = set}));
}

TEST_P(EveryPipeline, SeveralTasksACoreWithSeveralTilesEach) {
  const Overrides set{{"block_kv", "64"}, {"block_q", "12"}, {"cores_used", "2"}, {"chunk_rows", "8"}};
  expect_clean(with_pipeline({.heads = 4, .kv_heads = 2, .q_len = 40, .kv_len = 260, .causal = true, .set = set}));
}

Case random_case(uint32_t seed) {
  Dice dice{std::mt19937(seed)};
  Case c{.batch = dice.between(1, 3), .kv_heads = dice.between(1, 2), .seed = seed};
  const int64_t group = dice.between(1, 7);
  c.heads = c.kv_heads * group;
  c.q_len = dice.one_in(4) ? 1 : dice.between(2, 40);
  c.kv_len = dice.one_in(4) ? dice.between(1, 40) : dice.between(41, 400);
  c.dim = dice.between(1, 80);
  c.v_dim = dice.between(c.q_len == 1 ? 40 : 10, 80);  // Enough elements for the error to be a stable statistic.
  c.dtype = dice.one_in(2) ? DType::float16 : DType::bfloat16;
  c.layout = dice.one_in(2) ? Layout::bshd : Layout::bhsd;
  c.causal = dice.one_in(2);
  if (dice.one_in(2))
    std::generate_n(std::back_inserter(c.kv_lens), c.batch,
                    [&] { return dice.one_in(4) ? 0 : dice.between(1, c.kv_len); });
  if (dice.one_in(5)) c.q_offset = dice.between(-c.q_len, c.kv_len);
  const auto maybe_set = [&](const char* name, int64_t step, int64_t most) {
    if (dice.one_in(2)) c.set[name] = concat(step * dice.between(1, most));
  };
  c.set["block_kv"] = dice.one_in(3) ? "128" : "64";
  c.set["cores_used"] = concat(dice.between(1, 4));
  maybe_set("block_q", 1, 17);
  maybe_set("heads_per_task", 1, group);
  maybe_set("k_base", 16, 4);
  maybe_set("n_base", 16, 4);
  maybe_set("chunk_rows", 8, 3);
  maybe_set("kv_splits", 1, 4);
  for (const char* name : {"query_slots", "l0_slots", "l0c_slots", "score_slots", "pv_slots"}) maybe_set(name, 1, 2);
  maybe_set("kv_slots", 1, 4);
  maybe_set("outbox_slots", 1, 2);
  if (dice.one_in(4)) c.set["vector_cores"] = "1";
  if (dice.one_in(4)) c.set["softmax"] = "api";
  return c;
}

TEST_P(EveryPipeline, RandomShapes) {
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  const auto pipeline = static_cast<uint32_t>(std::stoul(name.substr(name.find('/') + 1)));
  for (uint32_t round = 0; round < 4; ++round) expect_clean(with_pipeline(random_case(1000 * pipeline + round)));
}

class EveryChip : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Ascend, EveryChip, testing::Values("910b4", "950pr", "950dt"));

TEST_P(EveryChip, DefaultPlansAtOddAndLargestWidths) {
  for (const int64_t dim : {1, 40, 59, 128, 255, 256}) {
    expect_clean(
        {.chip = GetParam(), .heads = 3, .q_len = 70, .kv_len = 150, .dim = dim, .v_dim = dim, .causal = true});
  }
}

TEST_P(EveryChip, TheLargestTiles) {
  for (const auto& [rows, keys] : {std::pair("128", "128"), std::pair("8", "512"), std::pair("16", "1024")}) {
    expect_clean({.chip = GetParam(),
                  .q_len = std::stoi(rows) + 2,
                  .kv_len = 2 * std::stoi(keys) + 70,
                  .dim = 48,
                  .v_dim = 48,
                  .set = {{"block_q", rows}, {"block_kv", keys}}});
  }
}

TEST(AscendKernel, SlicesBeyondTheSoftmaxFastPath) {
  expect_clean({.chip = "910b2",
                .q_len = 64,
                .kv_len = 300,
                .dim = 16,
                .v_dim = 16,
                .set = {{"block_q", "64"},
                        {"block_kv", "256"},
                        {"chunk_rows", "64"},
                        {"state_slots", "2"},
                        {"preload", "1"},
                        {"softmax", "api"}}});
}

TEST_P(EveryChip, LongDecodeSplitsByItself) {
  const Case decode{.chip = GetParam(), .batch = 3, .heads = 5, .q_len = 1, .kv_len = 2500, .kv_lens = {2500, 0, 70}};
  EXPECT_GT(decode.plan().design.kv_splits, 1);
  expect_clean(decode);
}

TEST_P(EveryChip, RowsThatSeeNothingAreZero) {
  for (const char* splits : {"1", "3"}) {
    expect_clean({.chip = GetParam(),
                  .q_len = 200,
                  .kv_len = 140,
                  .causal = true,
                  .set = {{"block_q", "25"}, {"block_kv", "64"}, {"kv_splits", splits}}});
  }
}

TEST_P(EveryChip, EmptyProblems) {
  expect_clean({.chip = GetParam(), .kv_len = 0});
  expect_clean({.chip = GetParam(), .q_len = 0});
  expect_clean({.chip = GetParam(), .batch = 0});
}

TEST_P(EveryChip, AnyFiniteScale) {
  for (const double scale : {0.0, -0.3, 2.0}) expect_clean({.chip = GetParam(), .causal = true, .scale = scale});
}

TEST_P(EveryChip, TokensFurtherApartThanOneCopyCanStride) {
  const Case wide{.chip = GetParam(), .heads = 257, .q_len = 2, .kv_len = 5, .dim = 256, .v_dim = 16};
  EXPECT_GT(wide.heads * wide.dim, 65535);
  expect_clean(wide);
}

TEST_P(EveryChip, AVectorCoreOfPaddingKeepsStepOverManyTiles) {
  expect_clean({.chip = GetParam(), .q_len = 1, .kv_len = 1400, .set = {{"block_kv", "64"}, {"handoff", "gm"}}});
}

TEST(AscendKernel, EachPartFillsItsOwnCoresAndNoMore) {
  for (const Chip& chip : kChips) {
    const Case setup{.chip = std::string(chip.name), .batch = 40, .q_len = 4, .kv_len = 20};
    EXPECT_EQ(setup.plan().design.cores_used, chip.cores);
    expect_clean(setup);
  }
}

TEST_P(EveryChip, OneVectorCoreDoesAllTheRows) {
  const Case setup{.chip = GetParam(), .q_len = 40, .kv_len = 300, .causal = true, .set = {{"vector_cores", "1"}}};
  const Outcome outcome = setup.trial().run();
  EXPECT_TRUE(clean(outcome));
  EXPECT_GT(outcome.simulation.attention.timing.busy.at(model::lane_of(1, model::Pipe::vector)), 0);
  EXPECT_EQ(outcome.simulation.attention.timing.busy.at(model::lane_of(2, model::Pipe::vector)), 0);
}

// Dealt in turn, one core would get all the long sequences.
TEST(AscendKernel, DynamicBalanceEvensOutWhatThePlanCannotKnow) {
  Case setup{.batch = 8, .q_len = 8, .kv_len = 1024, .kv_lens = {1024, 64, 1024, 64, 1024, 64, 1024, 64}};
  std::map<std::string, double> us;
  for (const char* balance : {"round_robin", "dynamic"}) {
    setup.set = {
        {"balance", balance}, {"cores_used", "2"}, {"block_kv", "64"}, {"kv_splits", "1"}, {"heads_per_task", "2"}};
    const Outcome outcome = setup.trial().run();
    EXPECT_TRUE(clean(outcome)) << balance;
    us[balance] = outcome.simulation.estimated_us - kLaunchUs;
  }
  EXPECT_LT(us["dynamic"], 0.75 * us["round_robin"]);
}

TEST_P(EveryChip, SoftcapsOfAnySize) {
  for (const double cap : {0.5, 30.0, 64.0, 65.0, 1e4})
    expect_clean({.chip = GetParam(), .causal = true, .scale = 2, .softcap = cap});
}

}  // namespace
}  // namespace fourstroke::ascend
