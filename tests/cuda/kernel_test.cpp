// The sm_80 kernel on calls with many row blocks and key tiles, which the shared conformance cases are too small for.
#include "api/call.h"
#include "cuda/arguments.h"
#include "cuda/kernels/codes.h"
#include "cuda/kernels/softcap.h"
#include "devices.h"
#include "support/random.h"

namespace fourstroke::test {
namespace {

using cuda::emulator::Timing;

/// A random scenario, with what CUDA refuses replaced by something that it takes.
Scenario cuda_scenario(std::uint64_t seed) {
  Scenario scenario = random_scenario(hash(seed, 'g'));
  Random random(hash(seed, 'u'));
  scenario.dtype = random.pick({DType::float16, DType::bfloat16});
  scenario.rules.keep_first = 0;
  scenario.indices = scenario.nan_key = std::nullopt;
  scenario.block_mask = std::nullopt;
  scenario.rules.block_size = std::nullopt;
  if (scenario.mask && scenario.mask->dtype == DType::float64) scenario.mask->dtype = DType::float32;
  if (std::max(scenario.head_dim, scenario.v_head_dim) > 256) {
    scenario.head_dim = random.pick({576, 576, 320});
    scenario.v_head_dim = scenario.head_dim - 64;
    scenario.v_is_view_of_k = true;
  } else if (!random.one_in(4)) {
    scenario.head_dim = round_up(scenario.head_dim, 8);
    scenario.v_head_dim = round_up(scenario.v_head_dim, 8);
  }
  // The emulator's time goes with the number of tiles, however little they hold.
  scenario.kv_heads = std::min<int64_t>(scenario.kv_heads, 2);
  scenario.sequences.resize(std::min<std::size_t>(scenario.sequences.size(), 3));
  for (SequenceSpec& sequence : scenario.sequences) {
    sequence.q_len = std::min(sequence.q_len, 300 / scenario.group);
    sequence.kv_len = std::min<int64_t>(sequence.kv_len, 700);
    sequence.kv_start = std::min(sequence.kv_start, sequence.kv_len);
  }
  if (random.one_in(3)) {
    for (const int side : {1, 2}) {
      if (!scenario.v_is_view_of_k && random.one_in(5)) continue;
      scenario.codes[side] = {.format = random.pick({Format::int8, Format::fp8_e4m3}),
                              .granularity = random.pick({Granularity::tensor, Granularity::head, Granularity::token}),
                              .scale_type = random.pick({DType::float32, DType::float16, DType::bfloat16})};
    }
  }
  return scenario;
}

/// The bound of docs/api.md holds for quantized K and V too, and the lse is as close as the CPU's.
testing::AssertionResult is_accurate(const Result& actual, const Inputs& inputs) {
  const Result expected = exact(inputs);
  const std::vector<double> values = expected.out.values();
  const bool many = std::count_if(values.begin(), values.end(), [](double value) { return value != 0; }) >= 1024;
  if (testing::AssertionResult close = close_to(actual.out, expected.out); many && !close) return close;
  if (testing::AssertionResult close = each_within(actual.lse, expected.lse, 2e-5); !close)
    return close << " (the lse)";
  return cuda_subject("decode").conforms(actual, expected);
}

TEST(CudaKernel, RandomProblemsMatchTheReference) {
  for (const std::uint64_t seed : seeds(120)) {
    SCOPED_TRACE(concat("seed ", seed));
    const Scenario scenario = cuda_scenario(seed);
    const Inputs inputs = make_inputs(scenario, cuda_subject("decode").fitted(random_storage(scenario, seed)));
    Random random(hash(seed, 'o'));
    Overrides overrides;
    if (random.one_in(2)) overrides["kv_splits"] = std::to_string(random.between(1, 7));
    if (random.one_in(4) && scenario.group < 8) overrides["heads_per_task"] = "1";
    const WithSettings settings({static_cast<Timing>(seed % 3), seed});
    EXPECT_NO_THROW(EXPECT_TRUE(is_accurate(DeviceCall(inputs).run(overrides), inputs)));
  }
}

struct ShapeCase {
  Inputs inputs;
  Overrides overrides;
};

/// Two row blocks, and enough tiles to go round the ring.
ShapeCase case_for(const cuda::MmaShape& shape, DType dtype, const Storage& storage = {}) {
  Scenario scenario{dtype,
                    1,
                    2,
                    shape.width,
                    shape.v_width,
                    shape.kernel == cuda::Kernel::latent,
                    {{shape.rows / 2 + 3, 4 * shape.keys + 5}}};
  scenario.rules.causal = true;
  return {make_inputs(scenario, storage),
          {{"kernel", cuda::kernels()[static_cast<int>(shape.kernel)].name}, {"kv_splits", "1"}}};
}

TEST(CudaKernel, EveryShapeGivesTheSameBitsUnderEveryTimingWithoutBankConflicts) {
  for (int n = 0; const cuda::MmaShape& shape : cuda::kMmaShapes) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      const auto [inputs, overrides] = case_for(shape, dtype);
      SCOPED_TRACE(concat(overrides.at("kernel"), " at width ", shape.width, " in ", name_of(dtype)));
      cuda::emulator::counts() = {};
      const WithSettings late({Timing::late, 1});
      const Result first = DeviceCall(inputs).run(overrides);
      EXPECT_TRUE(is_accurate(first, inputs));
      const WithSettings other({++n % 2 == 0 ? Timing::early : Timing::random, 2});
      EXPECT_TRUE(same_bits(DeviceCall(case_for(shape, dtype, {.page_size = 24}).inputs).run(overrides), first));
      EXPECT_EQ(cuda::emulator::counts().bank_conflicts, 0);
    }
  }
}

/// Chunks shorter than a tile and longer than a task. The second sequence begins with negative positions.
TEST(CudaKernel, ChunksBeginAndEndAnywhereInATile) {
  for (int n = 0; const int64_t chunk : {1, 37, 150}) {
    for (const char* kernel : {"prefill", "decode"}) {
      Scenario scenario{DType::float16, 1, 1, 64, 64, false, {{140, 400}, {140, 90}}};
      scenario.rules.chunk = chunk;
      scenario.rules.causal = ++n % 3 == 0;
      const Inputs inputs = make_inputs(scenario);
      const Overrides overrides{{"kernel", kernel}, {"kv_splits", n % 4 < 2 ? "1" : "3"}};
      EXPECT_TRUE(is_accurate(DeviceCall(inputs).run(overrides), inputs)) << kernel << ' ' << chunk;
    }
  }
}

TEST(CudaKernel, MoreThan32SplitsAreMerged) {
  Scenario scenario{DType::bfloat16, 1, 16, 64, 64, false, {{1, 64 * 37}, {1, 70}}};
  scenario.sinks = DType::float32;
  const Inputs inputs = make_inputs(scenario, {.page_size = 16});
  EXPECT_TRUE(is_accurate(DeviceCall(inputs).run({{"kv_splits", "37"}}), inputs));
}

TEST(CudaKernel, TheLowestFiniteMaskGivesTheMeanOverSplitKeys) {
  Inputs inputs = make_inputs({DType::bfloat16, 1, 1, 8, 8, false, {{1, 256}}});
  inputs.v = inputs.v.filled([](const Index& i) { return i[1] == 255 ? 257 : 1; });
  inputs.options.mask = inputs.hold(Array(DType::float32, {256}).filled(std::numeric_limits<float>::lowest()));
  for (const char* kernel : {"prefill", "decode"}) {
    EXPECT_EQ(DeviceCall(inputs).run({{"kernel", kernel}, {"kv_splits", "3"}}).out.values(), std::vector<double>(8, 2));
  }
}

TEST(CudaKernel, RowsThatStartOffAVectorAreReadByElement) {
  const Inputs inputs = make_inputs({DType::float16, 1, 20, 72, 72, false, {{1, 70}}});
  DeviceCall call(inputs);
  for (Operand* operand : {&call.q, &call.k}) {
    operand->data = static_cast<const std::byte*>(operand->data) + 2;
    operand->shape[3] = 64;
  }
  EXPECT_TRUE(is_accurate(call.run(), {inputs.q.slice(3, {1, 65}), inputs.k.slice(3, {1, 65}), inputs.v}));
}

TEST(CudaKernel, TinyAndHugeValueScalesSurviveFloat16) {
  for (const double size : {1e-4, 1e4}) {
    Inputs inputs = make_inputs({DType::float16, 1, 16, 64, 64, false, {{1, 200}}});
    const Array values =
        Array(DType::float16, {1, 200, 1, 64}).filled([&](const Index& i) { return size * inputs.v.get(i); });
    const Quantized codes = quantize(values, {Format::int8}, Role::v);
    inputs.v = Array(DType::float32, {1, 200, 1, 64});
    dequantize(codes, inputs.v);
    const Array wide = inputs.v;
    inputs.v = values;
    DeviceCall call(inputs);
    call.v = call.copy_of(codes);
    const auto widened = [](const Array& array) {
      return Array(DType::float32, {array.shape.begin(), array.shape.end()}).filled([&](const Index& i) {
        return array.get(i);
      });
    };
    EXPECT_TRUE(close_to(call.run().out, exact({widened(inputs.q), widened(inputs.k), wide}).out)) << size;
  }
}

TEST(CudaKernel, KeysAtTheLongestLength) {
  Inputs inputs{Array(DType::float16, {1, 2, 1, 8}).filled(0),
                Array(DType::float16, {1, 1, 1, 8}).filled(1),
                Array(DType::float16, {1, 1, 1, 8}).filled(6),
                {.causal = true, .window = {.left = 99}}};
  for (Array* array : {&inputs.k, &inputs.v}) {
    array->shape[1] = kMaxLength;
    array->strides[1] = 0;
  }
  for (const char* splits : {"1", "2"}) {
    const Result result = DeviceCall(inputs).run({{"kv_splits", splits}});
    EXPECT_EQ(result.out.values(), std::vector<double>(16, 6));
    EXPECT_NEAR(result.lse.values()[1], std::log(100), 1e-5);
  }
}

/// The emulator, or compute-sanitizer, is what would object.
TEST(CudaKernel, AnyLengthsAndPageIdsStayWithinTheTensors) {
  for (const std::uint64_t seed : seeds(60)) {
    Random random(seed);
    Scenario scenario{DType::float16, 1, 3, 16, 16, false, {{7, 70, 1, 1}, {7, 30}, {7, 90}}};
    scenario.rules.causal = random.one_in(2);
    if (random.one_in(2)) scenario.mask = MaskSpec{};
    const Storage storage{.layout = random.pick({Layout::bshd, Layout::thd, Layout::thd}),
                          .page_size = random.pick({0, 16}),
                          .spare_keys = random.pick({0, 5}),
                          .index_type = random.pick({DType::int32, DType::int64})};
    const Inputs inputs = make_inputs(scenario, storage);
    DeviceCall call(inputs);
    call.spoil_lengths(seed);
    const Overrides overrides{{"kernel", random.one_in(4) ? "prefill" : "decode"},
                              {"kv_splits", random.pick({"1", "2"})}};
    EXPECT_NO_THROW(std::ignore = call.run(overrides)) << "seed " << seed;
  }
}

TEST(CudaKernel, OnePlanFollowsTheLengthsOnTheDevice) {
  Scenario scenario{DType::bfloat16, 2, 8, 64, 64, false, {{1, 900}, {1, 900, 0, 0, 1}}};
  Inputs inputs = make_inputs(scenario, {.page_size = 16});
  const DeviceCall device(inputs);
  const Call call(make_problem(device.q, device.k, device.v, device.options), cuda_backend(), executor_of({}),
                  {{"kv_splits", "3"}});
  for (const int32_t length : {900, 0, 77}) {
    for (const Tensor& lens : {*inputs.options.kv_lens, *device.options.kv_lens})
      copy_bytes(&length, const_cast<void*>(lens.data), sizeof length);
    call.run(bind(call.problem(), device.q, device.k, device.v, device.outputs,
                  arguments_of(device.options, device.q.location())),
             executor_of({}));
    EXPECT_TRUE(is_accurate(device.result(), inputs)) << length;
  }
}

template <DType kType>
void expect_exact_codes(DType format) {
  for (std::uint32_t code = 0; code < 2 * 256; ++code) {
    const std::uint8_t bytes[] = {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(code * 7 + 1)};
    const auto pairs =
        cuda::widen_vector<kType>({{0, (bytes[0] | std::uint32_t{bytes[1]} << 8) << code / 256 * 16}}, format);
    for (const int half : {0, 1}) {
      const double got = cuda::ptx::cvt_f32<kType>(static_cast<std::uint16_t>(pairs.at[2 + code / 256] >> 16 * half));
      const double wanted = read_number(&bytes[half], format);
      EXPECT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted))) << name_of(format) << ' ' << +bytes[half];
    }
  }
}

TEST(CudaKernel, EveryCodeWidensExactly) {
  for (const DType format : {DType::int8, DType::float8_e4m3}) {
    expect_exact_codes<DType::float16>(format);
    expect_exact_codes<DType::bfloat16>(format);
  }
}

/// Both branches of cap_scores(), within a few ulp of float32.
TEST(CudaKernel, TheCapIsATanh) {
  for (int step = -4000; step <= 4000; ++step) {
    const float x = std::copysign(std::exp2(static_cast<float>(std::abs(step)) / 200 - 14), static_cast<float>(step));
    const bool near = std::abs(x) < cuda::kPolynomialReach;
    ASSERT_NEAR((near ? x * cuda::tanh_over_x(x) : cuda::tanh_far_from_zero(x)) / std::tanh(double{x}), 1, 3e-7) << x;
  }
  EXPECT_EQ(cuda::tanh_far_from_zero(-INFINITY), -1);
}

TEST(CudaKernel, ADivisorDividesEveryLength) {
  Random random(1);
  for (int n = 0; n < 20000; ++n) {
    const int64_t divisor = std::max<int64_t>(std::min((int64_t{1} << n % 32) + random.between(-2, 2), kMaxLength), 1);
    for (const int64_t value : {random.between(0, kMaxLength), kMaxLength, round_down(kMaxLength, divisor) - 1}) {
      ASSERT_EQ(cuda::quotient(static_cast<int>(value), cuda::divisor_of(divisor)), value / divisor)
          << value << " / " << divisor;
    }
  }
}

/// Whether one of a few schedules ends in a fault or a wrong result.
bool is_caught(const ShapeCase& tried, const char* fault, int occurrence) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const WithSettings settings({static_cast<Timing>((seed + 1) % 3), seed, fault, occurrence});
    try {
      if (!is_accurate(DeviceCall(tried.inputs).run(tried.overrides), tried.inputs)) return true;
    } catch (const cuda::emulator::Fault&) {
      return true;
    }
  }
  return false;
}

TEST(CudaPlantedFault, EachBarrierAndEachWaitIsNeeded) {
  if (on_a_gpu()) GTEST_SKIP() << "only the emulator can plant a fault";
  const ShapeCase decode = case_for(cuda::kMmaShapes[3], DType::float16);
  EXPECT_FALSE(is_caught(decode, "none", -1));
  // Two for each of five tiles; then one before the key warps join, one within that, and one before rows are written.
  for (int barrier = 0; barrier < 13; ++barrier) EXPECT_TRUE(is_caught(decode, "dropped barrier", barrier)) << barrier;
  for (int wait = 0; wait < 10; ++wait) EXPECT_TRUE(is_caught(decode, "wrong wait count", wait)) << wait;
  for (const int index : {1, 6}) {
    const ShapeCase other = case_for(cuda::kMmaShapes[index], DType::bfloat16);
    EXPECT_TRUE(is_caught(other, "dropped barrier", 2));
    EXPECT_TRUE(is_caught(other, "wrong wait count", 2));
  }
}

}  // namespace
}  // namespace fourstroke::test
