// The mistakes that the method warns of, planted in the kernel from outside, and caught by the model.
#include <set>

#include "ascend/kernel/attention.h"
#include "cases.h"

namespace fourstroke::ascend {
namespace {

using kernel::Tile;
using model::Action;
using model::HazardKind;
using model::Instruction;
using OnChip = kernel::KernelTraits<kernel::Arch3510, half, true>;

/// Two tasks of five tiles on one core, with rows for both vector cores.
Case long_run(Overrides set = {}, const char* chip = "950pr") {
  set.insert({{"block_q", "12"},
              {"block_kv", "64"},
              {"cores_used", "1"},
              {"preload", "2"},
              {"score_slots", "2"},
              {"pv_slots", "2"}});
  return {.chip = chip, .kv_len = 300, .set = set};
}

/// May change what a vector stroke is told.
using Tampering = std::function<void(Tile&, TilingData&, bool in_v2)>;

template <class Traits>
struct TamperedVectorBlock {
  void v0(const Tile& tile) { block.v0(tile); }
  void v1(Tile tile) {
    tamper(tile, tiling, false);
    block.v1(tile);
  }
  void v2(Tile tile) {
    tamper(tile, tiling, true);
    block.v2(tile);
  }
  void drain() { block.drain(); }

  TilingData& tiling;
  const Tampering& tamper;
  kernel::VectorBlock<Traits> block;
};

/// The shipped blocks and main loop, behind an entry point of our own.
template <class CubeTraits = OnChip, class VectorTraits = OnChip>
Trial planted(
    const Case& setup, const Tampering& tamper = [](Tile&, TilingData&, bool) {}) {
  Trial trial = setup.trial();
  trial.kernels.attention = [tamper](const KernelArguments& arguments, TilingData tiling) {
    if ASCEND_IS_AIC {
      kernel::CubeBlock<CubeTraits> cube(tiling, arguments, 0);
      kernel::DummyVectorBlock vector;
      kernel::run_pipeline<kernel::Arch3510>(tiling, arguments, 0, cube, vector);
    } else {
      kernel::DummyCubeBlock cube;
      const auto half_index = static_cast<uint32_t>(AscendC::GetBlockIdx());
      TamperedVectorBlock<VectorTraits> vector{tiling, tamper, {tiling, arguments, 0, half_index}};
      kernel::run_pipeline<kernel::Arch3510>(tiling, arguments, 0, cube, vector);
    }
  };
  return trial;
}

model::Interceptor dropping(const std::function<bool(const Instruction&)>& unwanted) { return std::not_fn(unwanted); }

bool is_flag(const Instruction& instruction, uint16_t flag) {
  return instruction.signal.mode != model::Signal::kEvent && instruction.signal.id % kSecondVectorCore == flag;
}

TEST(AscendMistake, NoneIsPlantedByTheHarnessItself) { EXPECT_TRUE(clean(planted(long_run()).run())); }

TEST(AscendMistake, LoopForMloop) {
  const auto by_loop = [](Tile& tile, TilingData&, bool) { tile.state_slot = tile.rescale_slot; };
  EXPECT_TRUE(found(planted(long_run(), by_loop).run(), HazardKind::unwritten, "UB row_max"));
}

// These three are in order, and replace only what has been read or may be left unread. So it is the values that tell.
TEST(AscendMistake, MloopForLoop) {
  const auto by_mloop = [](Tile& tile, TilingData&, bool) { tile.rescale_slot = tile.state_slot; };
  EXPECT_FALSE(planted(long_run(), by_mloop).run().accurate());
}

TEST(AscendMistake, TooFewStateSlots) {
  const Outcome outcome = long_run({{"state_slots", "1"}}).trial().run();
  EXPECT_GT(outcome.error, 10 * outcome.rounding);
}

TEST(AscendMistake, V1OverwritesWhatV2StillNeeds) {
  Trial trial = long_run({{"stages", "3"}}).trial();
  ASSERT_TRUE(clean(trial.run()));
  trial.plan.tiling.schedule.v2_before_v1 = false;
  const Outcome outcome = trial.run();
  EXPECT_GT(outcome.error, 10 * outcome.rounding);
}

// The method gives P two slots at any depth. The two-stage order needs PRELOAD_N + 1, the three-stage one PRELOAD_N.
TEST(AscendMistake, PNeedsASlotForEachTileInFlight) {
  for (const char* chip : {"910b2", "950pr"}) {
    for (const auto& [stages, preload, needed] : {std::array{2, 1, 2}, {2, 2, 3}, {2, 3, 4}, {3, 2, 2}, {3, 3, 3}}) {
      Overrides set{{"stages", concat(stages)}, {"preload", concat(preload)}, {"p_slots", concat(needed)}};
      EXPECT_TRUE(clean(long_run(set, chip).trial().run()));
      set["p_slots"] = concat(needed - 1);
      const Outcome outcome = long_run(set, chip).trial().run();
      EXPECT_TRUE(found(outcome, HazardKind::race, "weights") || found(outcome, HazardKind::overwritten, "weights"))
          << long_run(set, chip).text();
    }
  }
}

// The method also indexes O_acc by loop. Taken at its word, V2 reads a slot that the last tile did not write.
TEST(AscendMistake, AccumulatorIndexedByLoop) {
  const uint64_t spare = long_run().plan().footprint.used(Memory::ub);
  const auto by_loop = [spare](Tile& tile, TilingData& tiling, bool) {
    tiling.layout.accumulator.offset = spare + uint64_t{tile.rescale_slot} * tiling.layout.accumulator.slot_bytes;
  };
  EXPECT_TRUE(found(planted(long_run(), by_loop).run(), HazardKind::unwritten, "UB"));
}

TEST(AscendMistake, AccumulatorNotCleared) {
  const auto never_first = [](Tile& tile, TilingData&, bool in_v2) { tile.first = tile.first && !in_v2; };
  const Outcome in_ub = planted(long_run(), never_first).run();
  EXPECT_TRUE(found(in_ub, HazardKind::unwritten, "UB accumulator"));
  EXPECT_FALSE(in_ub.accurate());
}

TEST(AscendMistake, DroppedSetDeadlocks) {
  const auto no_p_ready =
      dropping([](const Instruction& i) { return i.action == Action::set && is_flag(i, kWeightsReady); });
  const Outcome outcome = long_run().trial().run(no_p_ready);
  ASSERT_TRUE(found(outcome, HazardKind::deadlock, "flag 2 of mode 4"));
  const auto& hazards = outcome.simulation.hazards;
  const auto cube = std::find_if(hazards.begin(), hazards.end(), [](const auto& h) { return h.pipe == "MTE1"; });
  ASSERT_NE(cube, hazards.end());
  EXPECT_EQ(cube->core, "AIC 0");
  EXPECT_EQ(cube->message, "waits for a set from AIV 0.0 that never comes");
  EXPECT_TRUE(cube->source().starts_with("handoff.h:"));
}

TEST(AscendMistake, DroppedWaitRacesAndLeavesTheFlagSet) {
  const auto no_wait =
      dropping([](const Instruction& i) { return i.action == Action::wait && is_flag(i, kScoresFree); });
  const Outcome outcome = long_run().trial().run(no_wait);
  EXPECT_TRUE(found(outcome, HazardKind::overwritten, "UB scores") || found(outcome, HazardKind::race, "UB scores"));
  EXPECT_TRUE(found(outcome, HazardKind::flag_leftover, "flag 1"));
}

// Without its sets and waits alike nothing hangs and nothing is left over, so only the accesses can give it away.
TEST(AscendMistake, EveryFlagAndEventIsNeeded) {
  for (const char* chip : {"910b2", "950pr"}) {
    Case setup = long_run({{"o_acc", "gm"}, {"block_q", "24"}, {"chunk_rows", "8"}}, chip);
    setup.q_len = 48;
    const Trial trial = setup.trial();
    std::set<std::string> kinds;
    const auto kind_of = [](const Instruction& i) {
      if (i.action != Action::set && i.action != Action::wait) return std::string();
      return i.signal.mode == model::Signal::kEvent ? concat(name_of(i.signal.from), "_", name_of(i.signal.to))
                                                    : concat("flag ", i.signal.id % kSecondVectorCore);
    };
    const auto collect = [&](const Instruction& i) { return kinds.insert(kind_of(i)), true; };
    ASSERT_TRUE(clean(trial.run(collect)));
    kinds.erase("");
    EXPECT_EQ(kinds.size(), 16);
    for (const std::string& kind : kinds) {
      const Outcome outcome = trial.run(dropping([&](const Instruction& i) { return kind_of(i) == kind; }));
      EXPECT_FALSE(outcome.simulation.hazards.empty()) << chip << " without " << kind;
    }
  }
}

struct ArchInMode2 : kernel::Arch3510 {
  static constexpr uint8_t kSyncMode = 2;
};

TEST(AscendMistake, UnequalModes) {
  const Outcome outcome = planted<OnChip, kernel::KernelTraits<ArchInMode2, half, true>>(long_run()).run();
  EXPECT_TRUE(found(outcome, HazardKind::mode_mismatch, "flag 0 of mode 2"));
  EXPECT_TRUE(found(outcome, HazardKind::deadlock));
}

struct ArchWithDefaultFixpipe : kernel::Arch3510 {
  static constexpr AscendC::FixpipeConfig kFixpipeToUb = AscendC::CFG_ROW_MAJOR;
};

TEST(AscendMistake, FixpipeWithoutIsToUb) {
  const Outcome outcome = planted<kernel::KernelTraits<ArchWithDefaultFixpipe, half, true>>(long_run()).run();
  ASSERT_TRUE(found(outcome, HazardKind::bad_parameter, "UB scores"));
  EXPECT_NE(outcome.simulation.hazards.front().message.find("isToUB"), std::string::npos);
}

TEST(AscendMistake, KernelOfThe950OnThe910B) {
  Trial trial = long_run({}, "910b2").trial();
  const Trial other = long_run().trial();
  trial.kernels = other.kernels;
  trial.plan.tiling = other.plan.tiling;
  const Outcome outcome = trial.run();
  for (const char* place : {"mode 4", "L0A left", "UB scores", "L1 weights"}) {
    EXPECT_TRUE(found(outcome, HazardKind::unsupported, place));
  }
}

TEST(AscendMistake, TightlyPackedWorkspaceStride) {
  Case setup = long_run({}, "910b2");
  setup.v_dim = 20;
  Trial trial = setup.trial();
  ASSERT_TRUE(clean(trial.run()));
  trial.plan.tiling.product_stride = 20;
  EXPECT_TRUE(found(trial.run(), HazardKind::misaligned, "products"));
}

TEST(AscendMistake, FlatWriteOfBsnd) {
  Trial trial = long_run().trial();
  trial.kernels.attention = [shipped = trial.kernels.attention](KernelArguments arguments, const TilingData& tiling) {
    arguments.out.token = tiling.v_head_dim;
    shipped(arguments, tiling);
  };
  const Outcome outcome = trial.run();
  EXPECT_TRUE(found(outcome, HazardKind::race, "GM out"));
  EXPECT_TRUE(found(outcome, HazardKind::unwritten, "GM out"));
}

TEST(AscendMistake, HostUnderestimatesABuffer) {
  Trial trial = long_run().trial();
  trial.plan.tiling.layout.scores.slot_bytes /= 2;
  EXPECT_TRUE(found(trial.run(), HazardKind::overflow, "UB scores"));
}

}  // namespace
}  // namespace fourstroke::ascend
