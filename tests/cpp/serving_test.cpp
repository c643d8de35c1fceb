// The cache and MLA through the C++ API, for the sanitizers and emulators. The Python tests go further.
#include "fourstroke/kv_cache.h"
#include "fourstroke/write_kv.h"
#include "serving/mla.h"
#include "support/harness.h"
#include "support/random.h"

namespace fourstroke::test {
namespace {

Array floats(const std::vector<int64_t>& extents, std::uint64_t seed) {
  return normal_array(DType::float32, extents, seed);
}

/// The reference on what the cache has stored. q is bhsd.
Array attend_to_pools(const KVCache& cache, KVCache::SequenceId sequence, const Array& q, int64_t v_width) {
  const std::vector<int32_t> pages = cache.pages(sequence);
  const Array length = integers({cache.length(sequence)});
  Array out(DType::float32, {1, q.shape[1], q.shape[2], v_width});
  attention(Tensor(q), cache.keys(), cache.values(), {out},
            {.layout = Layout::bhsd,
             .causal = true,
             .kv_lens = length,
             .block_table = Tensor(pages.data(), DType::int32, {1, std::ssize(pages)}),
             .backend = "reference"});
  return out;
}

TEST(Cache, ForksGrowApartInEveryFormat) {
  using enum Format;
  const std::optional<Quantization> formats[] = {
      {}, {{mxfp8}}, {{int8}}, {{.format = int8, .symmetric = false}}, {{fp8_e4m3}}, {{q8_0}}, {{q4_0}}};
  for (const std::optional<Quantization>& format : formats) {
    KVCache cache({.pages = 5,
                   .page_size = 40,
                   .kv_heads = 2,
                   .head_dim = 24,
                   .v_head_dim = 33,
                   .k_format = format,
                   .v_format = format});
    const Array cos = floats({100, 5}, 1);
    const Array sin = floats({100, 5}, 2);
    std::vector<KVCache::SequenceId> ids{cache.add_sequence()};
    cache.append(ids, floats({1, 75, 2, 24}, 3), floats({1, 75, 2, 33}, 4), {.rotary = Rotary{cos, sin}});
    ids.push_back(cache.fork(ids[0]));
    cache.truncate(ids[1], 61);
    cache.append(ids, floats({2, 7, 2, 24}, 5), floats({2, 7, 2, 33}, 6), {.rotary = Rotary{cos, sin, true}});
    EXPECT_EQ(cache.free_pages(), 1);

    const Array q = floats({2, 4, 3, 24}, 9);
    const Array before = attend_to_pools(cache, ids[1], q.slice(0, {0, 1}), 33);
    EXPECT_THROW(cache.append(ids, floats({2, 40, 2, 24}, 7), floats({2, 40, 2, 33}, 8)), Error);
    EXPECT_TRUE(same_bits(attend_to_pools(cache, ids[1], q.slice(0, {0, 1}), 33).values(), before.values()));
    for (const bool share_prefix : {false, true}) {
      const Array out(DType::float32, {2, 4, 3, 33}, 5);
      cache.attend(ids, Tensor(q), {out}, {{.layout = Layout::bhsd, .causal = true}, {}, share_prefix});
      for (int64_t n = 0; n < 2; ++n) {
        EXPECT_TRUE(close_to(out.slice(0, {n, n + 1}), attend_to_pools(cache, ids[n], q.slice(0, {n, n + 1}), 33)));
      }
    }
    for (const KVCache::SequenceId id : ids) cache.free(id);
    EXPECT_EQ(cache.free_pages(), 5);
  }
}

TEST(Cache, CountsTheBytesOfItsPools) {
  KVCacheConfig config{.pages = 3, .page_size = 5, .kv_heads = 1, .head_dim = 64, .v_head_dim = 32};
  config.k_format = {.format = Format::int8, .symmetric = false};
  EXPECT_EQ(KVCache(config).nbytes(), 15 * ((64 + 4 + 1) + 32 * 4));
  config.latent = true;
  EXPECT_EQ(KVCache(config).nbytes(), 15 * (64 + 4 + 1));
}

/// In float64: [1, tokens, heads, width] from the first columns of `x`'s only head, then `rest` of its last columns.
Array expand(const Array& x, const Array& weights, int64_t rest) {
  const int64_t width = weights.shape[1];
  return Array(DType::float64, {1, x.shape[1], weights.shape[0], width + rest}).filled([&](const Index& i) {
    if (i[3] >= width) return x.get({0, i[1], 0, weights.shape[2] + i[3] - width});
    double sum = 0;
    for (int64_t c = 0; c < weights.shape[2]; ++c) sum += weights.get({i[2], i[3], c}) * x.get({0, i[1], 0, c});
    return sum;
  });
}

TEST(Mla, BothFormsMatchTheDefinition) {
  const Array latents = floats({1, 50, 1, 45}, 1);
  const Array w_uk = floats({3, 17, 39}, 2);
  const Array w_uv = floats({3, 21, 39}, 3);
  const Options options{.scale = 0.03, .causal = true};
  KVCache cache({.pages = 8, .page_size = 7, .kv_heads = 1, .head_dim = 45, .v_head_dim = 39, .latent = true});
  const KVCache::SequenceId ids[] = {cache.add_sequence()};
  cache.append(ids, latents, {});
  for (const int64_t queries : {1, 37}) {
    const Array q = floats({1, queries, 3, 23}, 4);
    const Array wide = Array(DType::float64, {1, queries, 3, 23}).filled([&](const Index& i) { return q.get(i); });
    const Array expected(DType::float64, {1, queries, 3, 21});
    attention(Tensor(wide), Tensor(expand(latents, w_uk, 6)), Tensor(expand(latents, w_uv, 0)), {expected},
              {.scale = options.scale, .causal = true, .backend = "reference"});
    const MlaQueries parts{q.slice(3, {0, 17}), q.slice(3, {17, 23}), w_uk, w_uv};
    for (const MlaForm form : {MlaForm::absorbed, MlaForm::expanded}) {
      const Array out(DType::float32, {1, queries, 3, 21}, 5);
      const Array cached(DType::float32, {1, queries, 3, 21}, 6);
      mla_attention(parts, Tensor(latents), {out}, options, form);
      cache.attend_mla(ids, parts, {cached}, {options}, form);
      EXPECT_TRUE(close_to(out, expected) && out.gaps_untouched());
      EXPECT_TRUE(same_bits(cached.values(), out.values()));
    }
  }
}

TEST(Mla, SmallPassesAgreeWithOneUnderEveryOption) {
  for (const std::uint64_t seed : seeds(60)) {
    Scenario scenario = seed % 3 == 0 ? random_quantized_scenario(seed) : random_scenario(seed);
    scenario.dtype = DType::float32;
    scenario.kv_heads = 1;
    scenario.group = std::min<int64_t>(scenario.group, 4);
    scenario.head_dim = scenario.v_head_dim = 12;
    scenario.codes[0] = scenario.codes[2] = std::nullopt;
    scenario.v_is_view_of_k = false;
    scenario.rules.scale = 0.1;
    const Inputs inputs = make_inputs(scenario, random_storage(scenario, seed));
    const int last = inputs.q.rank - 1;
    const Array w_uk = floats({scenario.group, 8, 8}, 1);
    const Array w_uv = floats({scenario.group, 12, 8}, 2);
    const auto call = [&](const Result& result) {
      return serving::MlaCall({inputs.q.slice(last, {0, 8}), inputs.q.slice(last, {8, 12}), w_uk, w_uv},
                              serving::latent_view(inputs.operand(Role::k), kv_layout(inputs.options)),
                              result.outputs(), inputs.options);
    };
    const Result whole(inputs);
    call(whole).run(MlaForm::absorbed);
    for (const MlaForm form : {MlaForm::absorbed, MlaForm::automatic}) {
      const Result cut(inputs);
      call(cut).run(form, false, nullptr, Random(seed).pick({1, 3, 10, 40}) * 80 * scenario.group);
      EXPECT_TRUE(matches(cut, whole) && cut.out.gaps_untouched()) << "seed " << seed;
    }
  }
}

TEST(WriteKv, EncodesUnderASharedScaleOfEitherSign) {
  const Array tokens =
      Array(DType::float32, {2, 1, 40}).filled([](const Index& i) { return 0.5 * static_cast<double>(i[2] % 9 - 4); });
  for (const auto& [format, dtype] : {std::pair{Format::int8, DType::int8}, {Format::fp8_e4m3, DType::float8_e4m3}}) {
    for (const double scale : {0.25, -0.25}) {
      const Array codes(dtype, {1, 2, 1, 40}), stored(DType::float32, {1, 2, 1, 40});
      const Array scales = Array(DType::float32, {1, 1, 1, 1}).filled(scale);
      const Quantized pool{format, Role::k, Layout::bshd, codes, scales};
      write_kv(tokens, std::nullopt, pool, std::nullopt, integers({0, 1}));
      dequantize(pool, stored);
      EXPECT_EQ(stored.values(), tokens.values()) << name_of(format) << " under " << scale;
    }
  }
}

}  // namespace
}  // namespace fourstroke::test
