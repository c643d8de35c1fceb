// MLA, sparsity, pages, packed batches and quantization on the model, alone and together.
#include <numeric>

#include "cases.h"

namespace fourstroke::ascend {
namespace {

void add_sparsity(Case& c, Dice& dice) {
  if (dice.one_in(2)) {
    c.window = {dice.between(0, 150), dice.one_in(2) ? std::optional(dice.between(0, 40)) : std::nullopt};
    c.keep_first = dice.one_in(2) ? dice.between(1, 100) : 0;
  }
  if (c.layout == Layout::thd || dice.one_in(2)) return;
  c.block_size = {dice.between(1, 24), dice.one_in(2) ? 64 : dice.between(5, 150)};
  const int64_t heads = dice.one_in(2) ? c.heads : 1;
  c.block_mask.resize(c.batch * heads * ceil_div(c.q_len, c.block_size.rows) * ceil_div(c.kv_len, c.block_size.keys));
  std::generate(c.block_mask.begin(), c.block_mask.end(), [&] { return dice.one_in(2); });
}

void add_pages(Case& c, Dice& dice) {
  c.page_size = c.numbers == Numbers::mxfp8 ? 32 * dice.between(1, 3) : dice.between(1, 100);
  c.kv_len = round_up(c.kv_len, c.page_size);
  c.block_table.resize(c.batch * c.kv_len / c.page_size);
  std::iota(c.block_table.begin(), c.block_table.end(), 0);
  std::shuffle(c.block_table.begin(), c.block_table.end(), dice.random);
  std::generate_n(std::back_inserter(c.kv_lens), c.batch, [&] { return dice.between(c.kv_len / 2, c.kv_len); });
}

/// Some sequences decode, some are empty, and some rows belong to none.
void pack(Case& c, Dice& dice) {
  c.layout = Layout::thd;
  c.cu_seqlens_q = {dice.between(0, 3)};
  std::vector<int64_t> keys{0};
  for (int64_t n = 0; n < c.batch; ++n) {
    c.cu_seqlens_q.push_back(c.cu_seqlens_q.back() + (n == 0 ? c.q_len : dice.one_in(2) ? 1 : dice.between(0, 30)));
    keys.push_back(keys.back() + round_up(dice.between(n == 0 ? 70 : 0, 300), c.numbers == Numbers::mxfp8 ? 32 : 1));
  }
  c.q_len = c.cu_seqlens_q.back() + dice.between(0, 2);
  if (c.page_size != 0) return;
  c.cu_seqlens_k = keys;
  c.kv_len = keys.back();
}

void vary_plan(Case& c, Dice& dice) {
  const auto maybe_set = [&](const char* name, int64_t step, int64_t least, int64_t most) {
    if (dice.one_in(2)) c.set[name] = concat(step * dice.between(least, most));
  };
  c.set["block_kv"] = concat(64 * dice.between(1, 2));
  c.set["cores_used"] = concat(dice.between(1, 3));
  maybe_set("block_q", 1, 1, 17);
  maybe_set("k_base", 64, 1, 2);
  maybe_set("n_base", 32, 1, 2);
  maybe_set("chunk_rows", 16, 1, 2);
  maybe_set("kv_splits", 1, 1, 3);
  maybe_set("stages", 1, 1, 3);
  maybe_set("preload", 1, 1, 3);
  if (dice.one_in(3)) c.set["o_acc"] = "gm";
  if (c.numbers == Numbers::plain && dice.one_in(3)) c.set["handoff"] = "gm";
  if (dice.one_in(4)) c.set["vector_cores"] = "1";
  if (dice.one_in(5)) c.set["softmax"] = "api";
  if (c.chip != "910b2" && dice.one_in(3)) c.set["balance"] = "dynamic";
}

void add_what_models_need(Case& c, Dice& dice) {
  if (dice.one_in(3)) c.softcap = dice.one_in(2) ? 2 : 100;
  if (dice.one_in(3)) std::generate_n(std::back_inserter(c.sinks), c.heads, [&] { return dice.between(-3, 5); });
  if (dice.one_in(3)) {
    for (const Sequence& sequence : c.problem().sequences)
      c.kv_starts.push_back(dice.between(0, sequence.valid_keys.end * 2 / 3));
  }
  if (dice.one_in(3))
    add_mask(c, std::array{DType::boolean, DType::float16, DType::bfloat16, DType::float32}.at(dice.between(0, 3)),
             dice);
  if (c.numbers == Numbers::plain && dice.one_in(2)) c.rope_dim = dice.between(1, 64);
}

Case random_variant(const std::string& chip, Numbers numbers, uint32_t seed) {
  Dice dice{std::mt19937(seed)};
  Case c{.chip = chip, .batch = dice.between(1, 3), .kv_heads = dice.between(1, 2), .numbers = numbers, .seed = seed};
  c.heads = c.kv_heads * dice.between(2, 5);
  c.q_len = dice.one_in(4) ? 2 : dice.between(8, 40);
  c.kv_len = dice.between(70, 400);
  c.dim = dice.between(40, 140);
  c.v_dim = dice.between(40, 100);
  c.dtype = dice.one_in(2) ? DType::float16 : DType::bfloat16;
  c.layout = dice.one_in(2) ? Layout::bshd : Layout::bhsd;
  c.causal = dice.one_in(2);
  c.latent = numbers != Numbers::mxfp8 && c.v_dim <= c.dim && dice.one_in(3);
  if (dice.one_in(4)) c.out_format = chip != "910b2" && dice.one_in(2) ? Format::mxfp8 : Format::int8;
  if (dice.one_in(3)) add_pages(c, dice);
  if (dice.one_in(3)) pack(c, dice);
  if ((numbers == Numbers::int8 || numbers == Numbers::antiquant) && c.page_size == 0 && !c.latent) {
    c.key_columns = numbers == Numbers::antiquant && dice.one_in(3);
    c.value_columns = dice.one_in(3);
  }
  add_sparsity(c, dice);
  vary_plan(c, dice);
  if (dice.one_in(4)) c.chunk = dice.between(5, 200);
  add_what_models_need(c, dice);
  return c;
}

class EveryKernel : public testing::TestWithParam<std::pair<const char*, Numbers>> {};

INSTANTIATE_TEST_SUITE_P(Ascend, EveryKernel,
                         testing::Values(std::pair("910b2", Numbers::plain), std::pair("950pr", Numbers::plain),
                                         std::pair("910b2", Numbers::antiquant), std::pair("950pr", Numbers::antiquant),
                                         std::pair("910b2", Numbers::int8), std::pair("950dt", Numbers::int8),
                                         std::pair("950pr", Numbers::mxfp8)));

TEST_P(EveryKernel, RandomVariants) {
  const auto [chip, numbers] = GetParam();
  for (uint32_t seed = 0; seed < 32; ++seed)
    expect_clean(random_variant(chip, numbers, seed + 100 * static_cast<uint32_t>(numbers)));
}

TEST_P(EveryKernel, DefaultPlansForPrefillAndDecode) {
  const auto [chip, numbers] = GetParam();
  expect_clean({.chip = chip,
                .q_len = 130,
                .kv_len = 300,
                .dim = 128,
                .v_dim = 128,
                .causal = true,
                .numbers = numbers,
                .set = {{"cores_used", "1"}}});
  expect_clean({.chip = chip, .heads = 4, .q_len = 1, .kv_len = 2200, .dim = 128, .v_dim = 128, .numbers = numbers});
}

TEST_P(EveryKernel, TasksWithoutALiveTileStillWrite) {
  const auto [chip, numbers] = GetParam();
  for (const char* splits : {"1", "2"}) {
    expect_clean({.chip = chip,
                  .q_len = 40,
                  .kv_len = 256,
                  .numbers = numbers,
                  .block_mask = {0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0},
                  .block_size = {8, 64},
                  .set = {{"block_q", "8"}, {"block_kv", "64"}, {"cores_used", "1"}, {"kv_splits", splits}}});
  }
}

Case mla(const char* chip, Overrides set = {}) {
  return {.chip = chip,
          .heads = 20,
          .q_len = 2,
          .kv_len = 330,
          .dim = 576,
          .v_dim = 512,
          .causal = true,
          .latent = true,
          .set = std::move(set)};
}

size_t count(const Trial& trial, const std::function<bool(const model::Instruction&)>& wanted) {
  size_t found = 0;
  const Outcome outcome = trial.run([&](const model::Instruction& instruction) {
    found += wanted(instruction) ? 1 : 0;
    return true;
  });
  EXPECT_TRUE(clean(outcome));
  return found;
}

TEST(AscendMla, TheLatentIsLoadedOnceForBothProducts) {
  const auto loads_keys_or_values = [](const model::Instruction& instruction) {
    return !instruction.accesses.empty() &&
           (instruction.accesses[0].storage->name == "GM k" || instruction.accesses[0].storage->name == "GM v");
  };
  for (const char* chip : {"910b2", "950pr"}) {
    for (const char* o_acc : {"ub", "gm"}) {
      EXPECT_EQ(
          count(mla(chip, {{"block_q", "2"}, {"heads_per_task", "20"}, {"block_kv", "64"}, {"o_acc", o_acc}}).trial(),
                loads_keys_or_values),
          6);
    }
  }
}

TEST(AscendMla, ARotationNoDeeperThanThePipelineDeadlocks) {
  const Outcome outcome = mla("950pr", {{"block_kv", "64"}, {"preload", "2"}, {"kv_slots", "2"}}).trial().run();
  EXPECT_TRUE(found(outcome, model::HazardKind::deadlock, "MTE1_MTE2"));
}

// So the method's int32 segment could gain nothing that the output keeps.
TEST(AscendMla, AFloatAccumulatorHoldsOverManyTiles) {
  expect_clean({.heads = 2,
                .q_len = 1,
                .kv_len = 8192,
                .dim = 576,
                .v_dim = 512,
                .latent = true,
                .set = {{"block_kv", "64"}, {"kv_splits", "1"}, {"o_acc", "gm"}}});
}

TEST(AscendSparse, AHiddenTileSkipsAllFourStrokes) {
  const Case setup{.q_len = 8,
                   .kv_len = 1024,
                   .causal = true,
                   .window = {100, 0},
                   .keep_first = 4,
                   .set = {{"block_q", "8"}, {"block_kv", "64"}}};
  const Trial trial = setup.trial();
  for (const uint16_t flag : {kScoresReady, kWeightsReady, kProductsReady, kProductsFree}) {
    const auto sets_flag = [flag](const model::Instruction& instruction) {
      return instruction.action == model::Action::set && instruction.signal.mode == 4 &&
             instruction.signal.id % kSecondVectorCore == flag;
    };
    EXPECT_EQ(count(trial, sets_flag), 3 * kVectorCores) << flag;
  }
}

/// The chunk is keys 300 to 599: tiles 4 to 9. The window leaves tiles 4 and 5 for the kept keys, and 8 and 9.
TEST(AscendSparse, TheTilesOfOtherChunksAreSkipped) {
  const auto starts_v1 = [](const model::Instruction& instruction) {
    return instruction.action == model::Action::set && instruction.signal.mode == 4 &&
           instruction.signal.id == kScoresReady;
  };
  for (const char* splits : {"1", "3"}) {
    Case setup{.q_len = 8,
               .kv_len = 1024,
               .q_offset = 580,
               .chunk = 300,
               .set = {{"block_q", "8"}, {"block_kv", "64"}, {"kv_splits", splits}}};
    EXPECT_EQ(count(setup.trial(), starts_v1), 6);
    setup.window = {20, 0};
    setup.keep_first = 330;
    EXPECT_EQ(count(setup.trial(), starts_v1), 4);
  }
}

TEST(AscendQuantized, WidenedTilesNeedASlotFromV0ToV2) {
  const Case setup{.kv_len = 600, .numbers = Numbers::antiquant, .set = {{"block_q", "24"}, {"block_kv", "64"}}};
  Trial trial = setup.trial();
  --trial.plan.tiling.layout.widened.slots;
  const Outcome outcome = trial.run();
  EXPECT_TRUE(found(outcome, model::HazardKind::race, "widened") ||
              found(outcome, model::HazardKind::overwritten, "widened"));
}

TEST(AscendQuantized, ScalesOfPMustComeBackWithIt) {
  const Outcome outcome = Case{.numbers = Numbers::mxfp8}.trial().run([](const model::Instruction& instruction) {
    if (instruction.pipe != model::Pipe::mte3 || instruction.accesses.empty()) return true;
    const model::Access& target = instruction.accesses.back();
    return !target.storage->name_at(target.offset).starts_with("L1 weight_scales");
  });
  EXPECT_TRUE(found(outcome, model::HazardKind::unwritten, "L1 weight_scales"));
}

TEST(AscendQuantized, TheWidestRowsFitThe910B) {
  for (const Numbers numbers : {Numbers::antiquant, Numbers::int8})
    expect_clean({.chip = "910b2", .q_len = 3, .kv_len = 150, .dim = 1024, .v_dim = 1024, .numbers = numbers});
}

TEST(AscendMla, RopeTensorsStayApartFromPagedLatents) {
  for (const char* chip : {"910b4", "950pr"}) {
    const Case setup{.chip = chip,
                     .batch = 2,
                     .heads = 16,
                     .q_len = 1,
                     .kv_len = 256,
                     .dim = 512,
                     .v_dim = 512,
                     .kv_lens = {256, 130},
                     .latent = true,
                     .block_table = {3, 0, 2, 1},
                     .page_size = 128,
                     .rope_dim = 64};
    expect_clean(setup);
  }
}

}  // namespace
}  // namespace fourstroke::ascend
