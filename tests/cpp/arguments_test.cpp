// A plan is made from a description, and each run brings its own arguments.
#include "api/backends.h"
#include "core/tables.h"
#include "fourstroke/fourstroke.h"
#include "support/allocations.h"
#include "support/harness.h"

namespace fourstroke::test {
namespace {

Tensor without_memory(Tensor tensor) {
  tensor.data = nullptr;
  return tensor;
}

Options described(Options options) {
  for_each_table(
      [](const char* /*name*/, std::optional<Tensor>& table) {
        if (table) table->data = nullptr;
      },
      options);
  options.seed.reset();
  return options;
}

TEST(Arguments, APlanWithoutPointersServesLayersAndAllocatesNothing) {
  for (const std::uint64_t seed : seeds(40)) {
    Scenario scenario = random_scenario(seed);
    const Storage storage = random_storage(scenario, seed);
    const Plan planned = [&] {
      const Inputs first = make_inputs(scenario, storage);
      return plan(without_memory(first.q), without_memory(first.k), without_memory(first.v), described(first.options));
    }();
    const GuardedBytes workspace(static_cast<int64_t>(planned.workspace_bytes()));
    for (const int workers : {1, 5}) {
      for (SequenceSpec& sequence : scenario.sequences) ++sequence.seed;
      scenario.rules.seed = seed + workers;
      const Inputs layer = make_inputs(scenario, storage);
      const Result result(layer);
      SerialExecutor executor(workers);
      Arguments arguments = arguments_of(layer.options);
      arguments.workspace = workspace.bytes;
      arguments.executor = &executor;
      const int64_t before = allocations();
      planned.run_with(layer.q, layer.k, layer.v, result.outputs(), arguments);
      EXPECT_EQ(allocations(), before);
      const Result expected(layer);
      attention(layer.q, layer.k, layer.v, expected.outputs(), layer.options);
      EXPECT_TRUE(same_bits(result, expected)) << "seed " << seed;
    }
  }
}

TEST(Arguments, ABackwardPlanAllocatesNothing) {
  const Array x = normal_array(DType::float32, {1, 200, 2, 32}, 1);
  const Array k = normal_array(DType::float16, {1, 200, 2, 32}, 2);
  const Array out(DType::bfloat16, {1, 200, 2, 32});
  const Array lse(DType::float32, {1, 2, 200});
  const Array sinks = normal_array(DType::float32, {2}, 3);
  const Options options{.causal = true, .sinks = sinks, .out_dtype = DType::bfloat16};
  attention(x, k, x, {out, lse}, options);
  const auto blank = [] {
    return std::array{Array(DType::float32, {1, 200, 2, 32}), Array(DType::float16, {1, 200, 2, 32}),
                      Array(DType::float32, {1, 200, 2, 32}), Array(DType::float32, {2})};
  };
  const auto expected = blank();
  const auto actual = blank();
  attention_backward(x, k, x, {out, lse, out}, {expected[0], expected[1], expected[2], {}, expected[3]}, options);
  const BackwardPlan planned =
      plan_backward(without_memory(x), without_memory(k), without_memory(x), described(options));
  const GuardedBytes workspace(static_cast<int64_t>(planned.workspace_bytes()));
  const Gradients gradients{actual[0], actual[1], actual[2], {}, actual[3]};
  EXPECT_TRUE(error_of([&] {
                planned.run_with(x, k, x, {out, lse, out}, gradients,
                                 {.sinks = sinks, .workspace = workspace.bytes.subspan(1)});
              }).starts_with("workspace has"));
  EXPECT_TRUE(actual[3].untouched());
  const int64_t before = allocations();
  planned.run_with(x, k, x, {out, lse, out}, gradients, {.sinks = sinks, .workspace = workspace.bytes});
  EXPECT_EQ(allocations(), before);
  for (int n = 0; n < 4; ++n) EXPECT_TRUE(same_bits(actual[n].values(), expected[n].values()));
}

TEST(Arguments, MustFitThePlan) {
  const Array x = normal_array(DType::float32, {1, 4, 2, 8}, 1);
  const Array out(DType::float32, {1, 4, 2, 8});
  const Array sinks = normal_array(DType::float32, {2}, 2);
  const Array lengths = integers({3});
  const Plan planned = plan(x, x, x, {.sinks = without_memory(sinks), .kv_lens = lengths});
  const auto refusal = [&](const Arguments& arguments) {
    return error_of([&] { planned.run_with(x, x, x, {out}, arguments); });
  };
  EXPECT_EQ(refusal({}), "sinks has shape [2] but no data");
  EXPECT_EQ(refusal({.alibi_slopes = sinks, .sinks = sinks}),
            "alibi_slopes is given, but the plan was made without one");
  EXPECT_TRUE(refusal({.sinks = sinks, .kv_lens = lengths}).starts_with("kv_lens is given to a run"));
  EXPECT_TRUE(refusal({.sinks = Tensor(out.data, DType::float32, {2})}).starts_with("out overlaps sinks"));
  EXPECT_EQ(refusal({.sinks = sinks.on({DeviceKind::cuda, 1})}),
            "sinks is on CUDA device 1; expected it in host memory");
  EXPECT_TRUE(out.untouched());
}

TEST(Devices, HaveAKindAndAnIndex) {
  Tensor x(nullptr, DType::float16, {1, 4, 2, 64});
  EXPECT_EQ(x.location(), Device{});
  x.device = 2;
  EXPECT_EQ(x.location(), (Device{DeviceKind::cuda, 2}));
  EXPECT_EQ(x.on({}).device, kHost);
  const Tensor npu = x.on({DeviceKind::ascend, 2});
  EXPECT_EQ(error_of([&] { plan(x, npu, x); }), "k is on Ascend device 2; expected it on CUDA device 2");
#if defined(FOURSTROKE_ASCEND) && defined(__linux__)
  EXPECT_EQ(backend_for({}, npu.location()).info.name, "ascend");
#else
  EXPECT_EQ(error_of([&] { plan(npu, npu, npu); }),
            "q is on Ascend device 2; no backend in this build works in that memory");
#endif
  EXPECT_TRUE(
      error_of([&] { plan(npu, npu, npu, {.backend = "cuda"}); }).starts_with("q is on Ascend device 2; backend"));
}

}  // namespace
}  // namespace fourstroke::test
