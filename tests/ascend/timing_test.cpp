// The model's clock, its samples, and the planner's estimate against both. Nothing here measures the host's time.
#include <kernel_operator.h>

#include "cases.h"
#include "tools/ascend_tuner.h"

namespace fourstroke::ascend {
namespace {

double sampled_us(const Case& setup, uint64_t instructions = 30'000) {
  const model::Simulation simulation = model::sample(setup.plan(), setup.problem(), setup.tables(), instructions, 0);
  EXPECT_TRUE(simulation.hazards.empty()) << setup.text();
  return simulation.estimated_us;
}

Case llama(int64_t batch, int64_t q_len, int64_t kv_len, const char* chip = "950pr") {
  return {.chip = chip,
          .batch = batch,
          .heads = 32,
          .kv_heads = 8,
          .q_len = q_len,
          .kv_len = kv_len,
          .dim = 128,
          .v_dim = 128,
          .dtype = DType::bfloat16,
          .causal = true};
}

Case deepseek(int64_t batch, int64_t heads, const char* chip = "950pr") {
  return {.chip = chip,
          .batch = batch,
          .heads = heads,
          .q_len = 1,
          .kv_len = 4096,
          .dim = 576,
          .v_dim = 512,
          .latent = true};
}

TEST(AscendTiming, PipesOverlapUntilAnEventJoinsThem) {
  const Chip& chip = chip_of_target("ascend-950pr");
  const auto timing_of = [&](bool joined) {
    model::Device device(chip);
    auto* memory = reinterpret_cast<float*>(device.upload("data", std::vector<uint8_t>(32000)));
    const auto kernel = [&] {
      if (ASCEND_IS_AIC || AscendC::GetBlockIdx() == 1) return;
      AscendC::GlobalTensor<float> data;
      data.SetGlobalBuffer(memory);
      AscendC::DataCopy(AscendC::LocalTensor<float>(AscendC::TPosition::VECIN, 0, 8000), data,
                        AscendC::DataCopyParams{1, 1000, 0, 0});
      if (joined) AscendC::SetFlag<AscendC::HardEvent::MTE2_V>(0);
      if (joined) AscendC::WaitFlag<AscendC::HardEvent::MTE2_V>(0);
      AscendC::Duplicate(AscendC::LocalTensor<float>(AscendC::TPosition::VECCALC, 32000, 6400), 0.0F, 6400);
    };
    return device.launch({{1, model::KernelKind::mixed_1_2}}, kernel).timing;
  };
  const double copy = kCallCycles + 32000 / kGmBytesPerCycle + kLatencyCycles;
  EXPECT_DOUBLE_EQ(timing_of(false).cycles, copy);
  const model::Timing joined = timing_of(true);
  EXPECT_DOUBLE_EQ(joined.cycles, copy + kVectorStartCycles + 100);
  const auto& stalls = joined.stalls.at(model::kPipes + static_cast<int>(PIPE_V));
  EXPECT_NEAR(stalls.at(model::kBusyPipe + static_cast<int>(PIPE_MTE2)), copy, 4 * kCallCycles);
}

TEST(AscendTiming, OneGroupWithoutValuesStandsForAllWithThem) {
  for (const char* chip : {"910b2", "950pr"}) {
    const Case setup{
        .chip = chip, .q_len = 64, .kv_len = 500, .set = {{"block_q", "16"}, {"block_kv", "64"}, {"kv_splits", "2"}}};
    EXPECT_NEAR(setup.trial().run().simulation.estimated_us / sampled_us(setup), 1, 0.01);
  }
}

TEST(AscendTiming, AShortSampleGivesThePaceOfTheWhole) {
  const Case setup = llama(1, 4096, 4096);
  ASSERT_FALSE(model::sample(setup.plan(), setup.problem(), setup.tables(), 1'000'000, 0).attention.cut);
  ASSERT_TRUE(model::sample(setup.plan(), setup.problem(), setup.tables(), 12'000, 0).attention.cut);
  EXPECT_NEAR(sampled_us(setup, 12'000) / sampled_us(setup, 1'000'000), 1, 0.02);
}

TEST(AscendTiming, ASampleStillFindsRacesAndDeadlocks) {
  Case racing = llama(1, 8192, 8192), stuck = deepseek(512, 16);
  racing.set = {{"p_slots", "2"}};
  stuck.set = {{"preload", "2"}, {"kv_slots", "2"}};
  EXPECT_TRUE(found({{}, model::sample(racing.plan(), racing.problem(), racing.tables(), 5'000, 5'000)},
                    model::HazardKind::race, "weights"));
  EXPECT_TRUE(found({{}, model::sample(stuck.plan(), stuck.problem(), stuck.tables(), 5'000, 5'000)},
                    model::HazardKind::deadlock));
}

// The rows of docs/ascend-timing.md that a plan can follow, with their published times.
TEST(AscendTiming, FollowsThePublishedDesignsInOrder) {
  const Overrides serial{{"stages", "1"},    {"query_slots", "1"}, {"kv_slots", "1"}, {"l0_slots", "1"},
                         {"l0c_slots", "1"}, {"score_slots", "1"}, {"pv_slots", "1"}};
  Overrides through_gm = serial;
  through_gm["handoff"] = "gm";
  const std::pair<Overrides, double> rows[] = {
      {through_gm, 88378},
      {serial, 58697},
      {{{"preload", "1"}, {"query_slots", "1"}, {"kv_slots", "2"}, {"l0_slots", "1"}, {"l0c_slots", "1"}}, 31165},
      {{{"preload", "1"}, {"l0c_slots", "2"}}, 19447},
      {{{"preload", "3"}}, 15120}};
  double slower = kInfinity;
  for (const auto& [set, published] : rows) {
    Case setup{.heads = 1, .q_len = 131072, .kv_len = 131072, .dim = 128, .v_dim = 128, .causal = true, .set = set};
    setup.set.insert({{"block_q", "128"}, {"block_kv", "128"}, {"balance", "round_robin"}});
    const double us = sampled_us(setup, 5'000);
    EXPECT_NEAR(us / published, 1, 0.25) << setup.text();
    EXPECT_LT(us, std::exchange(slower, us)) << setup.text();
  }
}

TEST(AscendTiming, TheClosedFormStaysNearTheSimulation) {
  for (const char* chip : {"910b2", "950pr", "950dt"}) {
    std::vector<Case> cases{llama(1, 512, 512, chip), llama(1, 8192, 8192, chip), llama(1, 1, 32768, chip),
                            llama(16, 1, 8192, chip), deepseek(32, 128, chip),    deepseek(4, 16, chip)};
    cases.push_back(cases[1]);
    cases.back().window = {1023, 0};
    for (const Numbers numbers : {Numbers::antiquant, Numbers::int8}) {
      cases.push_back(cases[3]);
      cases.back().numbers = numbers;
    }
    for (const Case& setup : cases)
      EXPECT_NEAR(setup.plan().roofline.estimated_us() / sampled_us(setup), 1, 0.15) << setup.text();
  }
}

TEST(AscendTiming, PrefillNearsTheCubesPeakAndDecodeTheMemorys) {
  const double prefill_flops = 4.0 * 32 * 128 * 8192 * 8193 / 2;
  EXPECT_GT(prefill_flops / sampled_us(llama(1, 8192, 8192), 1'000'000) / 432.5e6, 0.85);
  const double decode_bytes = 16.0 * 8 * 8192 * 512;
  EXPECT_GT(decode_bytes / sampled_us(llama(16, 1, 8192)) / 1.6e6, 0.8);
}

TEST(AscendTuner, GainsLittleOnTheDefaultAndKeepsWhatIsPinned) {
  const Case setup = llama(1, 1024, 1024);
  const Tuning free = tune(setup.problem(), setup.tables(), setup.target(), {});
  EXPECT_GT(free.tried, 20);
  EXPECT_LE(free.by_default.estimated_us, 1.05 * free.best.front().estimated_us);
  const Tuning held =
      tune(setup.problem(), setup.tables(), setup.target(), {{"stages", "3"}, {"block_kv", "64"}, {"block_q", "16"}});
  for (const TunedPlan& plan : held.best) EXPECT_EQ(plan.design.block_kv, 64);
}

}  // namespace
}  // namespace fourstroke::ascend
