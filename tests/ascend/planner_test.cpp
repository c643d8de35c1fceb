// The planner's decisions, its refusals, and its checklist.
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "cases.h"
#include "plan/ascend/checklist.h"
#include "plan/ascend/loads.h"

namespace fourstroke::ascend {
namespace {

Case prefill(Overrides set = {}, const char* chip = "950pr") {
  return {.chip = chip,
          .heads = 32,
          .kv_heads = 8,
          .q_len = 8192,
          .kv_len = 8192,
          .dim = 128,
          .v_dim = 128,
          .causal = true,
          .set = std::move(set)};
}

Case decode(int64_t batch) {
  return {.batch = batch, .heads = 32, .kv_heads = 8, .q_len = 1, .kv_len = 8192, .dim = 128, .v_dim = 128};
}

std::string refusal_of(const Case& setup) {
  try {
    (void)setup.plan();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::set<std::string> failed_checks(const KernelPlan& plan) {
  std::set<std::string> ids;
  for (const Check& check : run_checklist(plan, find_limits(plan))) {
    if (!check.ok) ids.insert(check.id);
  }
  return ids;
}

TEST(AscendPlanner, PrefillMergesTheGroupAndStaysOnChip) {
  const KernelPlan plan = prefill().plan();
  EXPECT_EQ(plan.design.heads_per_task, 4);
  EXPECT_EQ(plan.design.handoff, kOnChip);
  EXPECT_EQ(plan.design.o_acc, kInUb);
  EXPECT_NE(plan.design.balance, kRoundRobin);
  EXPECT_EQ(prefill({{"balance", "zigzag"}}).plan().workspace_bytes(), 0);
  EXPECT_STRNE(plan.roofline.regime(), "memory");
  const double useful_flops = 4.0 * 32 * 8192 * 8192 * 128 / 2;
  EXPECT_GT(plan.roofline.cube_us, useful_flops / 432.6e6);
  EXPECT_LT(plan.roofline.cube_us, 1.1 * useful_flops / 432.6e6);
}

TEST(AscendPlanner, DecodeIsBoundByMemoryAndSplitsOnlyToFillCores) {
  const KernelPlan many = decode(16).plan();
  EXPECT_STREQ(many.roofline.regime(), "memory");
  EXPECT_NEAR(many.roofline.hbm_us, 16.0 * 8 * 8192 * 512 / 1.6e6, 1);
  EXPECT_EQ(many.design.kv_splits, 1);
  EXPECT_EQ(decode(1).plan().design.kv_splits, 4);
}

TEST(AscendPlanner, L2AbsorbsRereadsUntilItIsFull) {
  EXPECT_EQ(prefill().plan().roofline.l2_hit_rate, 1);
  Case huge = prefill();
  huge.q_len = huge.kv_len = 1 << 20;
  EXPECT_NEAR(huge.plan().roofline.l2_hit_rate, 0.25, 0.01);
}

TEST(AscendPlanner, HeadsShrinkToTheLargestLegalCountNotToOne) {
  Case setup = prefill({{"block_q", "64"}});
  setup.kv_heads = 2;
  const KernelPlan plan = setup.plan();
  EXPECT_GT(plan.design.heads_per_task, 1);
  EXPECT_LT(plan.design.heads_per_task, 16);
  EXPECT_EQ(failed_checks(plan).count("I2"), 0);
}

TEST(AscendPlanner, WorkspaceFollowsTheCoresUsed) {
  const uint64_t one =
      prefill({{"cores_used", "1"}, {"block_q", "32"}, {"block_kv", "128"}}, "910b2").plan().workspace_bytes();
  EXPECT_EQ(one, 128 * 128 * (4 * 4 + 4 * 2 + 4 * 4));
  EXPECT_EQ(prefill({{"block_q", "32"}, {"block_kv", "128"}}, "910b2").plan().workspace_bytes(), 24 * one);
  EXPECT_EQ((Case{.chip = "910b2", .q_len = 1}.plan().design.cores_used), 1);
}

TEST(AscendPlanner, ZigzagEvensOutCausalTasks) {
  const auto spread = [](const char* balance) {
    const Case setup = prefill({{"balance", balance}, {"block_q", "32"}, {"block_kv", "128"}});
    const TilingData tiling = setup.plan().tiling;
    const std::vector<uint64_t> tiles = count_tiles(tiling, {}).tiles;
    EXPECT_EQ(std::accumulate(tiles.begin(), tiles.end(), uint64_t{0}), 32 * 64 * 65 / 2);
    return *std::max_element(tiles.begin(), tiles.end()) - *std::min_element(tiles.begin(), tiles.end());
  };
  EXPECT_EQ(spread("zigzag"), 0);
  EXPECT_GT(spread("round_robin"), 32);
}

TEST(AscendPlanner, EveryDecisionCanBeSet) {
  for (const Decision& decision : kDecisions) {
    const Case setup = prefill({{decision.name, decision.text(decision.least)}});
    EXPECT_EQ(setup.plan().design.*decision.field, decision.least) << decision.name;
  }
}

TEST(AscendPlanner, RefusalsNameTheCause) {
  const std::pair<Case, const char*> cases[] = {
      {prefill({{"block_q", "128"}, {"heads_per_task", "4"}, {"k_base", "128"}, {"handoff", "gm"}}),
       "L0A would need 262144 bytes and has 65536"},
      {prefill({{"block_q", "128"}, {"block_kv", "1024"}}), "UB would need"},
      {prefill({{"handoff", "chip"}}, "910b2"), "no path from L0C to UB"},
      {prefill({{"balance", "dynamic"}}, "910b2"), "no scalar atomics"},
      {prefill({{"cores_used", "24"}}, "910b4"), "has 20"},
      {prefill({{"block_kv", "100"}}), "multiple of 64"},
      {prefill({{"heads_per_task", "5"}}), "only 4 query heads"},
      {prefill({{"cores_used", "33"}}), "has 32"},
      {prefill({{"preload", "4"}}), "preload"},
      {prefill({{"o_acc", "l1"}}), "ub, gm"},
      {prefill({{"bq", "4"}}), "block_q"},
      {prefill({{"query_slots", "2"}, {"kv_slots", "5"}}), "event ids"},
      {{.dtype = DType::float32}, "float16 or bfloat16"},
  };
  for (const auto& [setup, cause] : cases) {
    EXPECT_NE(refusal_of(setup).find(cause), std::string::npos) << setup.text() << ": " << refusal_of(setup);
  }
}

TEST(AscendPlanner, DefaultPlansOfAnySizeFitAndPassTheChecklist) {
  std::mt19937 random(7);
  const auto size = [&](uint32_t bits) { return 1 + static_cast<int64_t>(random() % (1U << random() % (bits + 1))); };
  for (int round = 0; round < 600; ++round) {
    Case setup{.chip = std::string(kChips.at(round % 13 + round % 2).name), .batch = size(6), .kv_heads = size(4)};
    setup.heads = setup.kv_heads * size(9);
    setup.q_len = size(20);
    setup.kv_len = size(30);
    setup.dim = size(8);
    setup.v_dim = size(8);
    setup.causal = random() % 2 == 0;
    if (round % 5 == 0) setup.window = {size(14), 0};
    if (round % 7 == 0) setup.dim = 576, setup.v_dim = 512, setup.latent = true;
    if (round % 11 == 0) setup.dim = 1024, setup.v_dim = size(10), setup.latent = false;
    if (round % 4 == 0) setup.numbers = round % 8 == 0 ? Numbers::antiquant : Numbers::int8;
    if (round % 12 == 1 && !setup.latent && setup.chip.starts_with("950")) setup.numbers = Numbers::mxfp8;
    const KernelPlan plan = setup.plan();
    EXPECT_EQ(failed_checks(plan), std::set<std::string>()) << setup.text();
    EXPECT_GT(plan.roofline.estimated_us(), 0) << setup.text();
  }
}

TEST(AscendPlanner, ARealPartGetsItsNearestRowAndItsOwnCores) {
  EXPECT_EQ(chip_of_part("Ascend910B4-1", 20).name, "910b4");
  EXPECT_EQ(chip_of_part("Ascend910B2C", 24).name, "910b2");
  EXPECT_EQ(chip_of_part("Ascend910_9391", 24).name, "910_9392");
  EXPECT_EQ(chip_of_part("Ascend950PR_9579", 14).cores, 14);
  for (const Chip& chip : kChips) EXPECT_EQ(architecture_of(chip.soc), chip.architecture());
  for (const char* older : {"Ascend910B", "Ascend910A", "Ascend310P3"}) EXPECT_EQ(architecture_of(older), 0);
}

using Damages = std::map<std::string, void (*)(KernelPlan&)>;

Check same_check(const KernelPlan& plan, const Check& wanted, const Evidence& evidence) {
  const std::vector<Check> checks = run_checklist(plan, find_limits(plan), evidence);
  return *std::find_if(checks.begin(), checks.end(),
                       [&](const Check& check) { return std::string(check.id) == wanted.id; });
}

/// A computed item fails on a damaged plan, and one for simulation is shown only by a whole run that does not refute
/// it.
void expect_can_fail(const KernelPlan& sound, const Check& check, const Damages& damages) {
  if (check.basis == Basis::computed || damages.contains(check.id)) {
    KernelPlan plan = sound;
    damages.at(check.id)(plan);
    EXPECT_EQ(failed_checks(plan).count(check.id), 1) << check.id;
  }
  if (!check.needs_run()) return;
  EXPECT_STREQ(check.basis_text(), "not yet shown") << check.id;
  EXPECT_STREQ(same_check(sound, check, {true}).basis_text(), "shown by simulation") << check.id;
  const Check refuted = same_check(sound, check, {true, {check.basis}});
  EXPECT_FALSE(refuted.ok || refuted.shown) << check.id;
}

TEST(AscendChecklist, EveryCheckCanFail) {
  const Damages damages{
      {"I1", [](KernelPlan& p) { p.tiling.schedule.v2_before_v1 = true; }},
      {"I2", [](KernelPlan& p) { p.pinned.heads_per_task = p.design.heads_per_task = 1, p.design.block_q = 16; }},
      {"I3", [](KernelPlan& p) { p.tiling.layout.row_sum.slots = 1; }},
      {"I4", [](KernelPlan& p) { p.tiling.kv_splits = 2; }},
      {"O1", [](KernelPlan& p) { p.tiling.schedule.c2_lag = 0; }},
      {"O2", [](KernelPlan& p) { p.tiling.layout.rescale.slots = 1; }},
      {"O4", [](KernelPlan& p) { p.tiling.layout.scores.memory = Memory::ub; }},
      {"O5", [](KernelPlan& p) { p.tiling.layout.accumulator.memory = Memory::gm; }},
      {"O7", [](KernelPlan& p) { p.tiling.layout.scores.slots = 16; }},
      {"O15", [](KernelPlan& p) { p.pinned.heads_per_task = p.design.heads_per_task = 1, p.design.block_q = 16; }},
      {"1", [](KernelPlan& p) { p.tiling.layout.left.slots = 9; }},
      {"2", [](KernelPlan& p) { p.tiling.layout.weights.slots = 2; }},
      {"3", [](KernelPlan& p) { p.tiling.schedule.v1_lag = 4; }},
      {"4", [](KernelPlan& p) { p.tiling.slice_rows = 12; }},
      {"5", [](KernelPlan& p) { p.tiling.block_kv = 48; }},
      {"6", [](KernelPlan& p) { p.tiling.layout.weights.slot_bytes *= 2; }},
      {"8", [](KernelPlan& p) { p.tiling.layout.results.slot_bytes = 1024; }},
      {"9", [](KernelPlan& p) { p.tiling.product_stride = 130; }},
      {"9b", [](KernelPlan& p) { p.tiling.tasks = 3; }},
      {"10", [](KernelPlan& p) { p.roofline.cube_us *= 10, p.design.block_q = 1; }},
  };
  const KernelPlan sound = prefill({}, "910b2").plan();
  EXPECT_EQ(failed_checks(sound), std::set<std::string>());
  for (const Check& check : run_checklist(sound, find_limits(sound))) {
    expect_can_fail(sound, check, damages);
  }
}

TEST(AscendChecklist, EveryCheckOfAVariantCanFail) {
  const Damages damages{
      {"M2", [](KernelPlan& p) { p.tiling.padded_v_dim = 640; }},
      {"M4", [](KernelPlan& p) { p.tiling.k_base = 1024; }},
      {"M5", [](KernelPlan& p) { p.tiling.layout.keys_values.slots = 1; }},
      {"Q1", [](KernelPlan& p) { p.tiling.scales.key_columns.slots = 1; }},
      {"Q2", [](KernelPlan& p) { p.tiling.scales.all_tiles /= 4; }},
      {"Q3", [](KernelPlan& p) { p.tiling.padded_v_dim = 496; }},
      {"Q5", [](KernelPlan& p) { p.tiling.k_base = 48; }},
      {"S2", [](KernelPlan& p) { p.tiling.layout.rescale.slots = 1; }},
  };
  const KernelPlan sound = Case{.heads = 16,
                                .q_len = 1,
                                .kv_len = 8192,
                                .dim = 576,
                                .v_dim = 512,
                                .window = {4000, 0},
                                .keep_first = 4,
                                .latent = true,
                                .numbers = Numbers::int8,
                                .out_format = Format::mxfp8}
                               .plan();
  EXPECT_EQ(failed_checks(sound), std::set<std::string>());
  for (const Check& check : variant_checks(sound)) {
    expect_can_fail(sound, check, damages);
  }
}

}  // namespace
}  // namespace fourstroke::ascend
