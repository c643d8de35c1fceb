// The inner loops of both kernels, on one core and one tile that stays in its cache. Compiled once for each
// instruction set; those that the CPU lacks are not listed.
#include <benchmark/benchmark.h>

#include <string>

#include "cpu/isa.h"
#include "cpu/kernels/decode/bundle_products.h"
#include "cpu/kernels/prefill/microkernel.h"
#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN

extern const Kernels kKernels;

namespace {

constexpr int64_t kHeadDim = 128;
constexpr int64_t kPrefillKeys = kMaxBlockKv;
constexpr int64_t kDecodeKeys = 32;

/// Read as any 16-bit type, its bytes are ordinary numbers too.
struct Buffer {
  Buffer() { std::fill(std::begin(data), std::end(data), std::bit_cast<float>(0x3C003C00)); }

  alignas(64) float data[kPrefillKeys * padded_stride(kHeadDim)];
};

struct TileRows {
  explicit TileRows(DType dtype) {
    const auto* first = reinterpret_cast<const std::byte*>(memory.data);
    for (int64_t key = 0; key < kDecodeKeys; ++key) rows[key] = first + key * kHeadDim * size_of(dtype);
  }
  [[nodiscard]] RowList list() const { return {{rows, 0, kDecodeKeys}, kHeadDim / kStripColumns}; }

  Buffer memory;
  const std::byte* rows[kDecodeKeys];
};

void report(benchmark::State& state, const char* unit, int64_t per_iteration) {
  state.counters[unit] = {static_cast<double>(per_iteration), benchmark::Counter::kIsIterationInvariantRate};
}

void time_multiply_keys(benchmark::State& state) {
  Buffer keys, queries, scores;
  PrefetchList nothing;
  PacedPrefetch ahead{nothing.cursor(), 0};
  for ([[maybe_unused]] auto iteration : state) {
    multiply_keys({keys.data, padded_stride(kHeadDim), kHeadDim}, kPrefillKeys, queries.data, scores.data, ahead);
    benchmark::DoNotOptimize(scores.data);
  }
  report(state, "FLOP", 2 * kPanelRows * kPrefillKeys * kHeadDim);
}

void time_multiply_values(benchmark::State& state) {
  Buffer values, weights, accumulators;
  const Vec rescale[2] = {splat(0.5F), splat(0.5F)};
  PrefetchList nothing;
  PacedPrefetch ahead{nothing.cursor(), 0};
  for ([[maybe_unused]] auto iteration : state) {
    multiply_values(
        {{values.data, padded_stride(kHeadDim), kHeadDim}, kPrefillKeys, weights.data, rescale, accumulators.data},
        ahead);
    benchmark::DoNotOptimize(accumulators.data);
  }
  report(state, "FLOP", 2 * kPanelRows * kPrefillKeys * kHeadDim);
}

/// Counted in scores, since what an exponential costs in FLOP is a matter of convention.
void time_online_softmax(benchmark::State& state) {
  Buffer scores, weights;
  Vec row_max[2] = {}, row_sum[2] = {}, rescale[2];
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(scores.data);
    online_softmax<2>(scores.data, kPrefillKeys * kPanelRows, weights.data, {row_max, row_sum, rescale});
    benchmark::DoNotOptimize(weights.data);
    benchmark::DoNotOptimize(row_sum);
  }
  report(state, "scores", kPanelRows * kPrefillKeys);
}

void time_score_bundle(benchmark::State& state, DType dtype) {
  const TileRows keys(dtype);
  Buffer queries, scores;
  PrefetchList nothing;
  PrefetchStreams ahead = nothing.streams(1);
  for ([[maybe_unused]] auto iteration : state) {
    bundle_products(dtype).score[state.range(0) - 1](keys.list(), queries.data, scores.data, ahead);
    benchmark::DoNotOptimize(scores.data);
  }
  report(state, "FLOP", 2 * state.range(0) * kDecodeKeys * kHeadDim);
}

void time_accumulate_bundle(benchmark::State& state, DType dtype) {
  const TileRows values(dtype);
  Buffer weights, accumulators;
  const float rescale[kBundleRows] = {0.5F, 0.5F, 0.5F, 0.5F};
  const Bundle bundle{0, 0, state.range(0), nullptr, accumulators.data, nullptr, weights.data, rescale, nullptr};
  PrefetchList nothing;
  PrefetchStreams ahead = nothing.streams(1);
  for ([[maybe_unused]] auto iteration : state) {
    bundle_products(dtype).accumulate[state.range(0) - 1](values.list(), bundle, /*skip_hidden=*/false, ahead);
    benchmark::DoNotOptimize(accumulators.data);
  }
  report(state, "FLOP", 2 * state.range(0) * kDecodeKeys * kHeadDim);
}

}  // namespace

FOURSTROKE_ISA_END

// Runs on any CPU, so it stands outside the region that enables the instructions.
namespace fourstroke::cpu::FOURSTROKE_ISA {
namespace {

bool register_benchmarks() {
  // Rows with further instructions repeat the kernels of a plainer one, which stands after them.
  const auto isa = std::find_if(isas().rbegin(), isas().rend(),
                                [](const Isa& any) { return any.kernels->decode == kKernels.decode; });
  if (!isa->supported) return false;
  const auto add = [&](const std::string& name, auto function, auto... arguments) {
    return benchmark::RegisterBenchmark((isa->name + ("/" + name)).c_str(), function, arguments...);
  };
  add("multiply_keys", time_multiply_keys);
  add("multiply_values", time_multiply_values);
  add("online_softmax", time_online_softmax);
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    add(std::string("score_bundle/") + name_of(dtype), time_score_bundle, dtype)->ArgName("rows")->Arg(1)->Arg(4);
    add(std::string("accumulate_bundle/") + name_of(dtype), time_accumulate_bundle, dtype)
        ->ArgName("rows")
        ->Arg(1)
        ->Arg(4);
  }
  return true;
}

[[maybe_unused]] const bool registered = register_benchmarks();

}  // namespace
}  // namespace fourstroke::cpu::FOURSTROKE_ISA
