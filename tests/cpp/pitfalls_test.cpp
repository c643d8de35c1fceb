// Small versions of inputs that have broken other attention kernels, each with its right value.
#include <cmath>

#include "support/harness.h"

namespace fourstroke::test {
namespace {

using Values = std::vector<double>;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kLowest = std::numeric_limits<float>::lowest();

/// One head of width 1, so that the scale is 1.
Inputs scalars(const Values& q, const Values& k, const Values& v, DType dtype = DType::float32) {
  const auto column = [&](const Values& values) { return array_of(dtype, {1, std::ssize(values), 1, 1}, values); };
  return {column(q), column(k), column(v)};
}

Inputs masked(Inputs inputs, DType dtype, const std::vector<int64_t>& shape, const Values& mask) {
  inputs.options.mask = inputs.hold(array_of(dtype, shape, mask));
  return inputs;
}

class Pitfall : public KernelTest {};
FOURSTROKE_ON_EVERY_KERNEL(Pitfall);

TEST_P(Pitfall, UnusedSlotsFullOfNanGiveTheBitsOfZeros) {
  for (const DType dtype : kKernelTypes) {
    for (const auto& [keys, page_size] : {std::pair{32, 0}, std::pair{13, 4}}) {
      const Scenario scenario{.dtype = dtype, .group = 2, .sequences = {{3, keys}}};
      Storage storage{.page_size = page_size, .spare_keys = 128 - keys};
      const Inputs poisoned = make_inputs(scenario, storage);
      storage.poison = false;
      EXPECT_TRUE(same_bits(run(poisoned), run(make_inputs(scenario, storage))));
      EXPECT_TRUE(is_right(poisoned));
    }
  }
}

TEST_P(Pitfall, AHiddenNanChangesNothing) {
  for (const DType dtype : kKernelTypes) {
    Inputs inputs = scalars({1}, {1, kNan}, {3, kNan}, dtype);
    EXPECT_EQ(run(masked(inputs, DType::boolean, {2}, {1, 0})).out.values(), Values{3});
    EXPECT_EQ(run(masked(inputs, dtype, {2}, {0, -kInfinity})).out.values(), Values{3});
    inputs.options = {.causal = true, .q_offset = 0};
    EXPECT_EQ(run(inputs).out.values(), Values{3});
  }
}

TEST_P(Pitfall, ANanReachesTheRowsThatSeeItAndNoOthers) {
  EXPECT_TRUE(same_bits(run(scalars({kNan, 0}, {1, 1}, {1, 3})).out.values(), {kNan, 2}));
  for (Inputs inputs : {scalars({0, 0}, {1, kNan}, {1, 3}), scalars({0, 0}, {1, 1}, {1, kNan})}) {
    inputs.options.causal = true;
    EXPECT_TRUE(same_bits(run(inputs).out.values(), {1, kNan}));
  }
  EXPECT_TRUE(same_bits(run(scalars({1}, {0, -1000}, {1, kNan})).out.values(), {kNan}));
}

TEST_P(Pitfall, AnInfiniteValueStaysInfinite) {
  EXPECT_EQ(run(scalars({0}, {0, 0, 0}, {1, 2, kInfinity})).out.values(), Values{kInfinity});
}

TEST_P(Pitfall, EmptySequencesInAPackedBatch) {
  const Scenario scenario{.kv_heads = 2, .group = 2, .sequences = {{1, 3}, {0, 0}, {1, 5}}};
  EXPECT_TRUE(is_right(make_inputs(scenario, {.layout = Layout::thd})));
}

TEST_P(Pitfall, NoKeysGiveZerosAndMinusInfinity) {
  const Result result = run(scalars({1, 2}, {}, {}));
  EXPECT_EQ(result.out.values(), (Values{0, 0}));
  EXPECT_EQ(result.lse.values(), (Values{-kInfinity, -kInfinity}));
}

TEST_P(Pitfall, NoQueriesAndNoSequencesAreValid) {
  EXPECT_EQ(run(scalars({}, {1}, {1})).out.values(), Values{});
  EXPECT_EQ(run(make_inputs({})).out.values(), Values{});
  const Result unowned = run(make_inputs({.v_head_dim = 1}, {.layout = Layout::thd, .spare_rows = 1}));
  EXPECT_EQ(unowned.out.values(), (Values{0, 0}));
  EXPECT_EQ(unowned.lse.values(), (Values{-kInfinity, -kInfinity}));
}

TEST_P(Pitfall, ARowThatSeesNoKeyGivesZeros) {
  const Result by_mask = run(masked(scalars({0, 0}, {1, 1}, {2, 4}), DType::boolean, {2, 2}, {0, 0, 1, 1}));
  EXPECT_EQ(by_mask.out.values(), (Values{0, 3}));
  EXPECT_EQ(by_mask.lse.values()[0], -kInfinity);

  Inputs causal = scalars({1, 1, 1}, {2}, {5});
  causal.options.causal = true;
  EXPECT_EQ(run(causal).out.values(), (Values{0, 0, 5}));
  EXPECT_EQ(run(causal).lse.values(), (Values{-kInfinity, -kInfinity, 2}));
}

TEST_P(Pitfall, ASinkCountsOnceAndUnscaled) {
  Inputs inputs = scalars({0}, Values(255), Values(255, 256));
  inputs.options = {.scale = 9, .sinks = inputs.hold(array_of(DType::float32, {1}, {0}))};
  EXPECT_EQ(run(inputs, {{"kv_splits", "4"}}).out.values(), Values{255});

  Inputs no_keys = scalars({1}, {}, {});
  no_keys.options = {.scale = 9, .sinks = no_keys.hold(array_of(DType::float32, {1}, {1.5}))};
  EXPECT_EQ(run(no_keys).out.values(), Values{0});
  EXPECT_EQ(run(no_keys).lse.values(), Values{1.5});
}

TEST_P(Pitfall, AVeryLowScoreStillBeatsAHiddenKey) {
  for (const DType dtype : kKernelTypes) {
    EXPECT_EQ(run(masked(scalars({1}, {-30000, 0}, {2, 9}, dtype), DType::boolean, {2}, {1, 0})).out.values(),
              Values{2});
  }
}

TEST_P(Pitfall, ARowOfTheLowestFiniteMaskGivesTheMean) {
  Values v(128, 1);
  v.back() = 257;
  const Inputs inputs = masked(scalars({1}, Values(128, 1), v), DType::float32, {128}, Values(128, kLowest));
  EXPECT_EQ(run(inputs).out.values(), Values{3});
  EXPECT_EQ(run(inputs, {{"block_kv", "32"}, {"kv_splits", "3"}}).out.values(), Values{3});
  const Values lowest_double(2, std::numeric_limits<double>::lowest());
  EXPECT_EQ(run(masked(scalars({1}, {1, 1}, {2, 4}), DType::float64, {2}, lowest_double)).out.values(), Values{3});
}

TEST_P(Pitfall, ABroadcastMaskEqualsFewerKeys) {
  Inputs inputs = make_inputs({.group = 2, .sequences = {{3, 4096}}});
  const Result expected = exact({inputs.q, inputs.k.slice(1, {0, 600}), inputs.v.slice(1, {0, 600})});
  inputs.options.mask =
      inputs.hold(Array(DType::boolean, {1, 1, 1, 4096}).filled([](const Index& i) { return i[3] < 600 ? 1 : 0; }));
  EXPECT_TRUE(matches(run(inputs), expected));
}

TEST_P(Pitfall, ZeroAndNegativeScalesWorkWithCausal) {
  Inputs inputs = scalars({1, 1}, {500, -500}, {2, 4});
  inputs.options = {.scale = 0, .causal = true};
  EXPECT_EQ(run(inputs).out.values(), (Values{2, 3}));
  inputs.options.scale = -1;
  EXPECT_EQ(run(inputs).out.values(), (Values{2, 4}));
}

TEST_P(Pitfall, StridesGiveTheBitsOfContiguousCopies) {
  const auto copy = [](const Array& array) {
    return Array(array.dtype, {array.shape.begin(), array.shape.end()}).filled([&](const Index& i) {
      return array.get(i);
    });
  };
  for (const DType dtype : kKernelTypes) {
    Inputs inputs{normal_array(dtype, {1, 5, 4, 64}, 1), normal_array(dtype, {1, 40, 2, 32}, 2),
                  normal_array(dtype, {1, 40, 2, 32}, 3)};
    inputs.q.shape[3] = 32;
    inputs.q.strides = {12345, 256, 64, 2};
    inputs.k.strides[2] = 0;
    inputs.v.strides = {7, 1, 40 * 32, 40};
    EXPECT_TRUE(same_bits(run(inputs), run({copy(inputs.q), copy(inputs.k), copy(inputs.v)})));
  }
}

TEST_P(Pitfall, OddWidthsAndGroups) {
  int next = 0;
  for (const int64_t width : {1, 40, 59, 72, 80, 1023}) {
    for (const int64_t group : {3, 5, 7}) {
      const int64_t keys = width < 100 ? 37 : 5;
      const Scenario scenario{kKernelTypes[(next++ + width) % 3], 2, group, width, width, false, {{2, keys}}};
      EXPECT_TRUE(is_right(make_inputs(scenario))) << "width " << width << ", group " << group;
    }
  }
}

TEST_P(Pitfall, OffsetsBeyond32Bits) {
  constexpr int64_t kFar = (int64_t{1} << 31) + 4096;
  const Inputs compact = make_inputs({.dtype = DType::bfloat16, .kv_heads = 2, .sequences = {{2, 2}, {2, 2, 0, 0, 1}}});
  for (const int axis : {0, 1, 2}) {
    const auto space = reserve(2 * kFar + (1 << 20));
    for (const int64_t offset : {int64_t{0}, 2 * kFar}) allow(space.get() + offset, 1 << 16);
    Inputs spread = compact;
    for (int64_t offset = 0; Array * array : {&spread.q, &spread.k, &spread.v}) {
      const Array source = *array;
      array->data = space.get() + (offset += 4096);
      array->strides[axis] = kFar;
      *array = array->filled([&](const Index& i) { return source.get(i); });
    }
    EXPECT_TRUE(same_bits(run(spread), run(compact))) << "axis " << axis;
  }
}

TEST_P(Pitfall, KeysAtTheLongestLength) {
  Inputs inputs = scalars({0, 0}, {1}, {6});
  for (Array* array : {&inputs.k, &inputs.v}) {
    array->shape[1] = kMaxLength;
    array->strides[1] = 0;
  }
  inputs.options = {.causal = true, .window = {.left = 2}, .keep_first = 1};
  EXPECT_EQ(run(inputs).out.values(), (Values{6, 6}));
  EXPECT_NEAR(run(inputs).lse.values()[1], std::log(4), 1e-6);
}

TEST_P(Pitfall, AWindowOfTwoIncludesTheQueryAndOneKeyBefore) {
  Inputs inputs = scalars({0, 0, 0}, {1, 1, 1}, {1, 2, 3});
  inputs.options = {.causal = true, .window = {.left = 1}};
  EXPECT_EQ(run(inputs).out.values(), (Values{1, 1.5, 2.5}));
}

TEST_P(Pitfall, PaddedTilesAloneAndTogether) {
  using Sizes = std::array<int64_t, 3>;
  for (const auto& [rows, keys, heads] : {Sizes{17, 20, 1}, Sizes{2, 300, 1}, Sizes{2, 20, 9}, Sizes{35, 300, 5}}) {
    const Scenario scenario{.kv_heads = heads, .head_dim = 9, .v_head_dim = 7, .sequences = {{rows, keys}}};
    EXPECT_TRUE(is_right(make_inputs(scenario))) << rows << " rows, " << keys << " keys, " << heads << " heads";
  }
}

TEST(BatchVariance, OneDecodeRowAloneAndAmong32InARoomyCache) {
  Scenario scenario{.dtype = DType::bfloat16, .group = 4, .sequences = {{1, 1500}}};
  const Inputs alone = make_inputs(scenario);
  for (int64_t n = 1; n < 32; ++n) scenario.sequences.push_back({1, 3 * n, 0, 0, static_cast<std::uint64_t>(n)});
  const Inputs together = make_inputs(scenario, {.spare_keys = 2000});
  for (const Backend* path : cpu_paths()) {
    EXPECT_TRUE(same_bits(run(*path, together).sequence(0), run(*path, alone).sequence(0))) << path->info.name;
  }
}

}  // namespace
}  // namespace fourstroke::test
