// The model's rules, each on a kernel of a few lines.
#include <kernel_operator.h>

#include "cases.h"

namespace fourstroke::ascend::model {
namespace {

using namespace AscendC;

LocalTensor<float> ub(uint32_t address, uint32_t count = 64) { return {TPosition::VECCALC, address, count}; }

constexpr uint32_t kEightBlocks = 64;

struct Script {
  std::function<void(const GlobalTensor<float>&)> cube = [](const auto&) {};
  std::function<void(const GlobalTensor<float>&)> first_vector = [](const auto&) {};
  std::function<void(const GlobalTensor<float>&)> second_vector = [](const auto&) {};
  const char* chip = "950pr";
  uint32_t groups = 1;
};

std::vector<Hazard> hazards_of(const Script& script) {
  Device device(Case{.chip = script.chip}.target());
  auto* memory = reinterpret_cast<float*>(device.allocate("data", 4096));
  device.launch({{script.groups, KernelKind::mixed_1_2}}, [&] {
    GlobalTensor<float> data;
    data.SetGlobalBuffer(memory);
    if ASCEND_IS_AIC {
      script.cube(data);
    } else {
      (GetBlockIdx() % 2 == 0 ? script.first_vector : script.second_vector)(data);
    }
  });
  return device.hazards();
}

std::string kinds_of(const Script& script) {
  std::string kinds;
  for (const Hazard& hazard : hazards_of(script)) kinds += concat(kinds.empty() ? "" : " ", name_of(hazard.kind));
  return kinds;
}

std::string kinds_on_vector_core(const std::function<void()>& body, const char* chip = "950pr") {
  return kinds_of({.first_vector = [&](const auto&) { body(); }, .chip = chip});
}

void fill_and_store(const GlobalTensor<float>& data) {
  Duplicate(ub(0), 1.0F, 64);
  SetFlag<HardEvent::V_MTE3>(0);
  WaitFlag<HardEvent::V_MTE3>(0);
  DataCopy(data, ub(0), kEightBlocks);
}

// The scheduler happens to play V before MTE3, so the values would be right.
TEST(AscendModel, ARaceIsReportedEvenInALuckyOrder) {
  int line = 0;
  const auto hazards = hazards_of({.first_vector = [&](const auto& data) {
    Duplicate(ub(0), 1.0F, 64);
    line = __LINE__ + 1;
    DataCopy(data, ub(0), kEightBlocks);
  }});
  ASSERT_EQ(hazards.size(), 1);
  EXPECT_EQ(hazards[0].text(), concat("race at model_test.cpp:", line, " (AIV 0.0, MTE3, UB): DataCopy reads what ",
                                      "Duplicate at model_test.cpp:", line - 2, " (AIV 0.0, V) may still be writing"));
  EXPECT_EQ(kinds_of({.first_vector = fill_and_store}), "");
}

TEST(AscendModel, OnThe910BOnePipeNeedsABarrierBetweenDependentSteps) {
  for (const bool barrier : {false, true}) {
    const auto body = [&] {
      Duplicate(ub(0), 1.0F, 64);
      if (barrier) PipeBarrier<PIPE_V>();
      Exp(ub(256), ub(0), 64);
    };
    EXPECT_EQ(kinds_on_vector_core(body, "910b2"), barrier ? "" : "race");
    EXPECT_EQ(kinds_on_vector_core(body, "950pr"), "");
  }
}

TEST(AscendModel, AFullBarrierOrdersAllPipesOfOneCoreOnly) {
  const auto store = [](const auto& data) {
    Duplicate(ub(0), 1.0F, 64);
    PipeBarrier<PIPE_ALL>();
    DataCopy(data, ub(0), kEightBlocks);
    PipeBarrier<PIPE_ALL>();
  };
  const auto load = [](const auto& data) {
    PipeBarrier<PIPE_ALL>();
    DataCopy(ub(0), data, kEightBlocks);
  };
  EXPECT_EQ(kinds_of({.first_vector = store}), "");
  EXPECT_NE(kinds_of({.first_vector = store, .second_vector = load}), "");
}

TEST(AscendModel, NothingOrdersTwoGroups) {
  const auto overlapping = [](const auto& data) { fill_and_store(data[8 * GetBlockIdx()]); };
  const auto apart = [](const auto& data) { fill_and_store(data[32 * GetBlockIdx()]); };
  EXPECT_EQ(kinds_of({.first_vector = overlapping, .groups = 2}), "race");
  EXPECT_EQ(kinds_of({.first_vector = apart, .groups = 2}), "");
}

TEST(AscendModel, AWaitStallsTheWhole910BButOnePipeOfThe950) {
  Script script;
  script.first_vector = [](const auto& data) {
    fill_and_store(data);
    CrossCoreSetFlag<2, PIPE_MTE3>(0);
  };
  script.second_vector = [](const auto&) { CrossCoreSetFlag<2, PIPE_MTE3>(0); };
  script.cube = [](const auto& data) {
    CrossCoreWaitFlag<2, PIPE_MTE1>(0);
    DataCopy(LocalTensor<float>(TPosition::A1, 0, 64), data, Nd2NzParams{1, 8, 8, 0, 8, 8, 1, 0});
  };
  EXPECT_NE(kinds_of(script), "");
  script.chip = "910b2";
  EXPECT_EQ(kinds_of(script), "");
  script.second_vector = [](const auto&) {};
  EXPECT_EQ(kinds_of(script), "deadlock");
}

TEST(AscendModel, PipesRunAheadOfEachOther) {
  const auto wait_first = [] {
    WaitFlag<HardEvent::MTE2_V>(0);
    SetFlag<HardEvent::MTE2_V>(0);
  };
  EXPECT_EQ(kinds_on_vector_core(wait_first), "");
}

TEST(AscendModel, AFlagCountsToFifteen) {
  for (const int count : {15, 16}) {
    const auto sets = [&](const auto&) {
      for (int i = 0; i < count; ++i) CrossCoreSetFlag<4, PIPE_FIX>(19);
    };
    const auto waits = [&](const auto&) {
      for (int i = 0; i < count; ++i) CrossCoreWaitFlag<4, PIPE_V>(3);
    };
    EXPECT_EQ(kinds_of({.cube = sets, .second_vector = waits}), count == 15 ? "" : "flag_overflow");
  }
}

TEST(AscendModel, AnEventCountsToOne) {
  const auto twice = [] {
    for (int i = 0; i < 2; ++i) SetFlag<HardEvent::MTE2_V>(0);
    for (int i = 0; i < 2; ++i) WaitFlag<HardEvent::MTE2_V>(0);
  };
  EXPECT_EQ(kinds_on_vector_core(twice), "flag_overflow");
  EXPECT_EQ(kinds_on_vector_core([] { SetFlag<HardEvent::MTE2_V>(0); }), "flag_leftover");
}

TEST(AscendModel, AWaitDefaultsToMode0) {
  EXPECT_EQ(kinds_of({.cube = [](const auto&) { CrossCoreSetFlag<4, PIPE_FIX>(1); },
                      .first_vector = [](const auto&) { CrossCoreWaitFlag(1); }}),
            "mode_mismatch deadlock");
}

TEST(AscendModel, MemoriesHaveTheirTrueSize) {
  for (const auto& [chip, bytes] : {std::pair("910b2", 184U * 1024 - 256), std::pair("950pr", 248U * 1024)}) {
    const uint32_t last = bytes - 256;
    EXPECT_EQ(kinds_on_vector_core([&] { Duplicate(ub(last), 0.0F, 64); }, chip), "");
    EXPECT_EQ(kinds_on_vector_core([&] { Duplicate(ub(last + 32), 0.0F, 64); }, chip), "overflow");
  }
  EXPECT_EQ(kinds_of({.first_vector = [](const auto& data) { fill_and_store(data[1000]); }}), "overflow");
}

TEST(AscendModel, RefusesWhatTheVendorsDebuggingStopsAt) {
  EXPECT_EQ(kinds_on_vector_core([] { ub(0, 0); }), "bad_parameter");
  for (const uint32_t offset : {1, 2}) {
    const auto reduce = [&] {
      Duplicate(ub(0), 1.0F, 64);
      WholeReduceMax(ub(256)[offset], ub(0), 64, 1, 1, 1, 8);
    };
    EXPECT_EQ(kinds_on_vector_core(reduce), offset == 2 ? "" : "misaligned");
  }
}

TEST(AscendModel, BrokenRulesOfSingleCalls) {
  EXPECT_EQ(kinds_on_vector_core([] { Duplicate(ub(0), 0.0F, 65); }), "overflow");
  EXPECT_EQ(kinds_on_vector_core([] { Duplicate(ub(0)[4], 0.0F, 8); }), "misaligned");
  EXPECT_EQ(kinds_on_vector_core([] { Exp(ub(0), ub(256), 64); }), "unwritten");
  EXPECT_EQ(kinds_on_vector_core([] { Exp(ub(0), ub(32), 64); }), "bad_parameter");
  EXPECT_EQ(kinds_on_vector_core([] { SetFlag<HardEvent::MTE2_V>(6); }), "bad_parameter");
  EXPECT_EQ(kinds_on_vector_core([] { CrossCoreSetFlag<4, PIPE_V>(16); }), "bad_parameter");
  EXPECT_EQ(kinds_on_vector_core([] { CrossCoreSetFlag<2, PIPE_ALL>(0); }), "bad_parameter");
  EXPECT_EQ(kinds_on_vector_core([] { CrossCoreSetFlag<4, PIPE_V>(0); }, "910b2"), "unsupported");
  EXPECT_EQ(kinds_on_vector_core([] { PipeBarrier<PIPE_M>(); }), "unsupported");
  EXPECT_EQ(kinds_of({.cube = [](const auto&) { Duplicate(ub(0), 0.0F, 64); }}), "unsupported");
  EXPECT_EQ(kinds_of({.first_vector = [](const auto& data) { DataCopy(ub(16), data, kEightBlocks); }}), "misaligned");
}

std::string kinds_of_softmax(uint32_t rows, bool tiled_as_basic_block, uint32_t scratch_bytes = 8192) {
  return kinds_on_vector_core([&] {
    const SoftMaxShapeInfo shape{rows, 64, rows, 64};
    const auto scores = ub(0, 512);
    Duplicate(scores, 1.0F, 512);
    PipeBarrier<PIPE_V>();
    SoftmaxFlashV2<float, false, false, true>(
        scores, ub(2048), ub(2304), scores, ub(2560), ub(2048), ub(2304), {TPosition::VECCALC, 4096, scratch_bytes},
        SoftMaxFlashV2TilingFunc(shape, 4, 4, scratch_bytes, false, tiled_as_basic_block), shape);
  });
}

TEST(AscendModel, SoftmaxMustAgreeWithItsTiling) {
  EXPECT_EQ(kinds_of_softmax(8, true), "");
  EXPECT_EQ(kinds_of_softmax(8, false), "softmax_tiling");
  EXPECT_EQ(kinds_of_softmax(7, true), "softmax_tiling");
  EXPECT_EQ(kinds_of_softmax(8, true, 1024), "overflow");
}

}  // namespace
}  // namespace fourstroke::ascend::model
