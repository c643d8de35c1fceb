// Causal attention over a prompt in one call, then a decode step that is planned once and run for each layer.
#include <fourstroke/fourstroke.h>

#include <cmath>
#include <cstdio>
#include <vector>

namespace fs = fourstroke;

constexpr std::int64_t kLayers = 4, kTokens = 256, kHeads = 8, kKvHeads = 2, kWidth = 64;

/// One sequence in the default layout: [batch, tokens, heads, width].
struct Activations {
  Activations(std::int64_t tokens, std::int64_t heads)
      : shape{1, tokens, heads, kWidth}, values(tokens * heads * kWidth) {}

  fs::MutableTensor view() { return {values.data(), fs::DType::float32, shape}; }

  std::vector<std::int64_t> shape;
  std::vector<float> values;
};

Activations made_up(std::int64_t tokens, std::int64_t heads, double frequency) {
  Activations result(tokens, heads);
  for (double n = 0; float& value : result.values) value = static_cast<float>(std::sin(frequency * ++n));
  return result;
}

int main() try {
  Activations q = made_up(kTokens, kHeads, 0.3);
  const fs::Tensor last_query(&q.values[(kTokens - 1) * kHeads * kWidth], fs::DType::float32, {1, 1, kHeads, kWidth});

  // Planning needs only shapes. After this, a decode step allocates nothing.
  const fs::Tensor cache_shape(nullptr, fs::DType::float32, {1, kTokens, kKvHeads, kWidth});
  const fs::Plan decode = fs::plan(last_query, cache_shape, cache_shape);
  std::vector<std::byte> workspace(decode.workspace_bytes());
  std::puts(decode.report().c_str());

  Activations prefilled(kTokens, kHeads);
  Activations decoded(1, kHeads);
  for (int layer = 0; layer < kLayers; ++layer) {
    Activations k = made_up(kTokens, kKvHeads, 0.5 + layer);
    Activations v = made_up(kTokens, kKvHeads, 0.7 + layer);
    fs::attention(q.view(), k.view(), v.view(), {prefilled.view()}, {.causal = true});
    decode.run(last_query, k.view(), v.view(), {decoded.view()}, workspace);

    // The last token sees every key either way.
    std::printf("layer %d: prefill %f, decode %f\n", layer, prefilled.values.back(), decoded.values.back());
    if (!(std::abs(prefilled.values.back() - decoded.values.back()) < 1e-5)) return 1;
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
