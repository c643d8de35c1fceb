// The planner, and how the API treats tensors on a device. Their pointers here lead to memory that faults.

#include "api/call.h"
#include "cuda/arguments.h"
#include "cuda/kernels/tasks.h"
#include "devices.h"
#include "fourstroke/fourstroke.h"

namespace fourstroke::test {
namespace {

MutableTensor unreadable(DType dtype, const std::vector<int64_t>& shape, int device = 0) {
  static const auto space = reserve(int64_t{1} << 44);
  static int64_t made = 0;
  MutableTensor tensor(space.get() + (made++ % 1024 << 34), dtype, shape);
  tensor.device = device;
  return tensor;
}

/// Llama 3 8B's heads.
struct Layer {
  Layer(int64_t batch, int64_t q_len, int64_t kv_len, int64_t width = 128)
      : q(unreadable(DType::bfloat16, {batch, q_len, 32, width})),
        k(unreadable(DType::bfloat16, {batch, kv_len, 8, width})),
        v(unreadable(DType::bfloat16, {batch, kv_len, 8, width})),
        out(unreadable(DType::bfloat16, {batch, q_len, 32, width})) {}

  [[nodiscard]] cuda::Plan planned(int chip = 0, const Overrides& overrides = {}) const {
    return cuda::make_plan(make_problem(q, k, v, options), cuda::chips()[chip], overrides);
  }
  [[nodiscard]] std::string plan_error(const Overrides& overrides = {}) const {
    return error_of([&] { plan(q, k, v, options, "h100", overrides); });
  }

  Tensor q, k, v;
  MutableTensor out;
  Options options;
};

void expect_says(const std::string& message, const char* cause) {
  EXPECT_NE(message.find(cause), std::string::npos) << message;
}

TEST(CudaPlan, HasEveryKeyForBothChips) {
  const Layer layer(1, 4096, 4096);
  for (const char* target : {"h100", "a100"}) {
    const Plan planned = plan(layer.q, layer.k, layer.v, {.causal = true}, target);
    for (const char* key : {"kernel", "block_q", "block_kv", "heads_per_task", "m_eff", "tasks", "cores_used",
                            "kv_splits", "workspace_bytes", "regime", "estimated_us"}) {
      expect_says(planned.to_json(), concat('"', key, "\": ").c_str());
    }
    expect_says(planned.report(), "never compared with a device");
    expect_says(error_of([&] { planned.run(layer.q, layer.k, layer.v, {layer.out}, {}); }), "only planned for");
  }
}

TEST(CudaPlan, PrefillIsBoundByComputeAndNeedsNoWorkspace) {
  Layer layer(2, 8192, 8192);
  const cuda::Plan full = layer.planned(1);
  EXPECT_STREQ(full.entry->name, "prefill");
  EXPECT_EQ(full.blocks_per_sm, 2);
  EXPECT_EQ(full.workspace_bytes, 0);
  EXPECT_EQ(full.estimate.flops, 4.0 * 2 * 32 * 8192 * 8192 * 128);
  EXPECT_GT(full.estimate.compute_us, 10 * full.estimate.memory_us);
  EXPECT_EQ(full.schedule.section_sets, 4);  // 4 MiB a head, in half of 40 MiB, in even sections.
  layer.options.causal = true;
  EXPECT_NEAR(layer.planned(1).estimate.flops / full.estimate.flops, 0.5, 0.01);
}

TEST(CudaPlan, DecodeIsSplitOnlyAsFarAsFillsTheChip) {
  const cuda::Plan lone = Layer(1, 1, 32768).planned();
  EXPECT_STREQ(lone.entry->name, "decode");
  EXPECT_GE(lone.schedule.tasks, 128);
  EXPECT_LT(lone.workspace_bytes, 8 << 20);
  EXPECT_GT(lone.estimate.memory_us, lone.estimate.compute_us);
  EXPECT_EQ(Layer(1, 1, 200).planned().schedule.kv_splits, 1);
  EXPECT_EQ(Layer(256, 1, 4096).planned().schedule.kv_splits, 1);

  Layer batch(32, 1, 8192);
  EXPECT_EQ(batch.planned().schedule.kv_splits, 1);
  batch.options.kv_lens = unreadable(DType::int32, {32});
  EXPECT_GT(batch.planned().schedule.kv_splits, 1) << "its lengths may be ragged";
}

TEST(CudaPlan, TasksComeLongestFirstWithinASection) {
  Layer layer(1, 1000, 1000);
  layer.options.causal = true;
  const Problem problem = make_problem(layer.q, layer.k, layer.v, layer.options);
  const cuda::Params params = cuda::make_params(problem, layer.planned(0, {{"kv_splits", "1"}}),
                                                bind(problem, layer.q, layer.k, layer.v, {layer.out}, {}));
  int keys = 1000;
  int rows = 0;
  for (int index = 0; index < params.schedule.tasks; ++index) {
    const cuda::Task task = cuda::find_task(params, index);
    EXPECT_LE(task.keys.end, std::exchange(keys, task.keys.end));
    rows += task.rows;
  }
  EXPECT_EQ(rows, 1000 * 32);
}

TEST(CudaPlan, ATaskVisitsOnlyItsOwnChunk) {
  Layer layer(1, 1024, 1024);
  layer.options.chunk = 256;
  const Problem problem = make_problem(layer.q, layer.k, layer.v, layer.options);
  const cuda::Params params = cuda::make_params(problem, layer.planned(0, {{"kv_splits", "1"}}),
                                                bind(problem, layer.q, layer.k, layer.v, {layer.out}, {}));
  for (int index = 0; index < params.schedule.tasks; ++index) {
    const cuda::Task task = cuda::find_task(params, index);
    EXPECT_EQ(task.keys.begin, cuda::query_of(params, task, 0) / 256 * 256);
    EXPECT_EQ(task.keys.end, task.keys.begin + 256);
  }
}

TEST(CudaPlan, OverridesAreTakenOrRefusedByName) {
  const Layer layer(1, 1, 4096);
  const cuda::Plan forced = layer.planned(0, {{"kernel", "prefill"}, {"kv_splits", "5"}, {"heads_per_task", "2"}});
  EXPECT_EQ(forced.schedule.tasks, 16 * 5);
  expect_says(layer.plan_error({{"kernel", "latent"}}), "kernel 'latent' does not take");
  expect_says(layer.plan_error({{"kernel", "fast"}}), "expected one of: prefill, decode");
  expect_says(layer.plan_error({{"block_kv", "48"}}), "is built for 64");
  expect_says(layer.plan_error({{"heads_per_task", "3"}}), "a divisor of the group");
  expect_says(layer.plan_error({{"preload", "1"}}), "preload");
}

TEST(CudaBackend, RefusesByName) {
  const auto error_with = [](const Options& options) {
    Layer layer(1, 4, 64);
    layer.options = options;
    return layer.plan_error();
  };
  expect_says(error_with({.window = {4}, .keep_first = 1}), "keep_first");
  expect_says(error_with({.mask = unreadable(DType::float64, {64})}), "float64 mask");
  expect_says(error_with({.indices = unreadable(DType::int32, {1, 4, 2})}), "indices");
  expect_says(error_with({.dropout_p = 0.1, .seed = 1}), "dropout_p");
  expect_says(error_with({.out_format = Format::int8}), "out_format");
  expect_says(Layer(1, 4, 64, 512).plan_error(), "expected at most 256");
  expect_says(Layer(1, kMaxLength, 1, 8).plan_error(), "the limit is");
  const Layer layer(1, 4, 64);
  expect_says(error_of([&] { attention_backward(layer.q, layer.k, layer.v, {}, {}); }), "'cuda' has no backward pass");
}

TEST(CudaBackend, APlanForMlaNeedsVToStayAViewOfK) {
  const Layer layer(1, 1, 64, 512);
  const Call call(make_problem(layer.q, layer.k, layer.k, {}), cuda_backend(), executor_of({}));
  expect_says(
      error_of([&] { call.run(bind(call.problem(), layer.q, layer.k, layer.v, {layer.out}, {}), executor_of({})); }),
      "expected a view of k");
}

TEST(CudaBackend, HostCodeNeverReadsADeviceTensor) {
  const Layer layer(1, 4, 64);
  const Array host(DType::bfloat16, {1, 4, 32, 128});
  std::vector<const char*> on_the_host{"cpu", "reference"};
#ifdef FOURSTROKE_ASCEND
  on_the_host.push_back("ascend-model:910b2");
#endif
  for (const char* backend : on_the_host) {
    expect_says(error_of([&] { attention(layer.q, layer.k, layer.v, {layer.out}, {.backend = backend}); }),
                "q is on CUDA device 0");
  }
  expect_says(error_of([&] { attention(host, layer.k, layer.v, {host}); }), "k is on CUDA device 0");
  expect_says(error_of([&] { attention(host, host, host, {layer.out}); }), "out is on CUDA device 0");
  expect_says(error_of([&] { attention(host, host, host, {host}, {.kv_lens = unreadable(DType::int32, {1})}); }),
              "kv_lens is on CUDA");
  expect_says(error_of([&] { quantize(layer.k, {}, Role::k); }), "on CUDA device 0");
  const Tensor lse = unreadable(DType::float32, {1, 32, 4});
  expect_says(error_of([&] { merge({&layer.q, 1}, {&lse, 1}, {host}); }), "out is in host memory");
  const Tensor host_out = host;
  expect_says(error_of([&] { merge({&host_out, 1}, {&lse, 1}, {host}); }), "lses[0] is on CUDA device 0");
  const Array tokens(DType::bfloat16, {1, 32, 128});
  expect_says(error_of([&] { write_kv(tokens, std::nullopt, layer.out, std::nullopt, integers({0})); }),
              "k_pool is on CUDA device 0");
}

TEST(CudaBackend, EveryTensorMustBeOnTheDeviceOfQ) {
  Layer layer(1, 4, 64);
  const auto run_error = [&] {
    return error_of([&] {
      const Call call(make_problem(layer.q, layer.k, layer.v, layer.options), cuda_backend(), executor_of({}));
      call.run(
          bind(call.problem(), layer.q, layer.k, layer.v, {layer.out}, arguments_of(layer.options, layer.q.location())),
          executor_of({}));
    });
  };
  layer.options.sinks = Tensor(static_cast<const std::byte*>(layer.k.data) + 2, DType::float32, {32});
  expect_says(run_error(), "sinks is in host memory; expected it on CUDA device 0");
  layer.options.sinks->device = 0;
  expect_says(run_error(), "expected a multiple of its element's 4 bytes");
  layer.options = {};
  layer.v.device = 1;
  expect_says(run_error(), "v is on CUDA device 1; expected it on CUDA device 0");
  layer.q.device = layer.k.device = layer.v.device = kHost;
  expect_says(run_error(), "out is on CUDA device 0; expected it in host memory");
  layer.out.device = kHost;
  expect_says(run_error(), "backend 'cuda' expects it on a CUDA device");
}

TEST(CudaBackend, SaysHowItWasTestedAndWhyItCannotRun) {
  const std::vector<BackendInfo> all = info().backends;
  const auto entry = std::find_if(all.begin(), all.end(), [](const BackendInfo& one) { return one.name == "cuda"; });
  ASSERT_NE(entry, all.end());
  expect_says(entry->verified, "emulated only");
  if (entry->unavailable.empty()) return;
  const Layer layer(1, 4, 64);
  expect_says(error_of([&] { attention(layer.q, layer.k, layer.v, {layer.out}); }), entry->unavailable.c_str());
}

}  // namespace
}  // namespace fourstroke::test
