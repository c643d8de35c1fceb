// merge() and write_kv() on the device, against the same calls on the CPU.
#include "core/numbers.h"
#include "devices.h"
#include "fourstroke/write_kv.h"
#include "support/random.h"

namespace fourstroke::test {
namespace serving_tests {

constexpr Device kGpu{DeviceKind::cuda, 0};

/// Like merge() in layout bhsd. The result is one of the parts if it lies in the same memory.
void merge_on_device(const std::vector<Array>& outs, const std::vector<Array>& lses, const Array& out,
                     const std::optional<Array>& lse) {
  DeviceCopies copies;
  const auto lse_of = [&](const Array& array) {
    return lse_view("lse", copies.copy_of(array), Layout::bhsd, Shape(array), kGpu);
  };
  const auto rows_of = [&](const Array& array) { return heads_view("out", copies.copy_of(array), Layout::bhsd, kGpu); };
  std::vector<Heads> out_views(outs.size());
  std::vector<Table> lse_views(lses.size());
  std::transform(outs.begin(), outs.end(), out_views.begin(), rows_of);
  std::transform(lses.begin(), lses.end(), lse_views.begin(), lse_of);
  cuda_backend().merge(
      {out_views, lse_views, std::bit_cast<MutableHeads>(rows_of(out)), lse ? writable(lse_of(*lse)) : MutableTable{}},
      0, nullptr);
  copies.copy_back(out);
  if (lse) copies.copy_back(*lse);
}

TEST(CudaMerge, RandomPartsGiveTheirWeightedMean) {
  for (const std::uint64_t seed : seeds(60)) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const auto scramble = [&] { return random.one_in(2) ? 0 : random.bits(); };
    const DType dtype = kKernelTypes[seed % 3];
    const std::vector<int64_t> rows{random.between(1, 2), random.between(1, 3), random.between(1, 5)};
    const std::vector<int64_t> shape{rows[0], rows[1], rows[2], random.pick({7, 64, 128, 131, 264})};
    const double level = random.pick({0, -300, 300});
    std::vector<Array> outs, lses;
    for (int64_t part = random.pick({1, 2, 2, 3, 32}); part > 0; --part) {
      const Array& lse = lses.emplace_back(Array(DType::float32, rows, scramble()).filled([&](const Index&) {
        return random.one_in(4) ? -kInfinity : level + 3 * normal(random.bits());
      }));
      outs.push_back(Array(dtype, shape, scramble()).filled([&](const Index& i) {
        return lse.get({i[0], i[1], i[2]}) == -kInfinity ? NAN : normal(random.bits());
      }));
    }
    const Array exact_lse = Array(DType::float64, rows).filled([&](const Index& i) {
      double sum = 0;
      for (const Array& lse : lses) sum += std::exp(lse.get(i));
      return std::log(sum);
    });
    const Array exact_out = Array(DType::float64, shape).filled([&](const Index& i) {
      double sum = 0;
      for (std::size_t part = 0; part < outs.size(); ++part) {
        const double lse = lses[part].get({i[0], i[1], i[2]});
        if (lse != -kInfinity) sum += std::exp(lse - exact_lse.get({i[0], i[1], i[2]})) * outs[part].get(i);
      }
      return sum;
    });
    const bool in_place = random.one_in(3);
    const Array out = in_place ? outs.back() : Array(random.pick({dtype, DType::float32}), shape, scramble());
    const Array lse = in_place ? lses.back() : Array(DType::float32, rows, scramble());
    const bool with_lse = !random.one_in(4);
    const WithSettings settings({.seed = seed});
    merge_on_device(outs, lses, out, with_lse ? std::optional(lse) : std::nullopt);
    EXPECT_TRUE(close_to(out, exact_out));
    EXPECT_TRUE(!with_lse || each_within(lse, exact_lse, 2e-6 + 1e-7 * std::abs(level)));
    EXPECT_TRUE(out.gaps_untouched() && lse.gaps_untouched());
  }
}

TEST(CudaMerge, ExtremeLsesGiveWhatTheCpuGives) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  const std::vector<Array> outs{array_of(DType::float32, {1, 1, 5, 1}, {2, 2, 2, 2, NAN}),
                                array_of(DType::float32, {1, 1, 5, 1}, {4, 4, 4, NAN, NAN})};
  const std::vector<Array> lses{array_of(DType::float32, {1, 1, 5}, {kLowest, kInfinity, NAN, 0, -kInfinity}),
                                array_of(DType::float32, {1, 1, 5}, {kLowest, 0, 0, -1000, -kInfinity})};
  const Array out(DType::float32, {1, 1, 5, 1}), lse(DType::float32, {1, 1, 5});
  merge(std::vector<Tensor>(outs.begin(), outs.end()), std::vector<Tensor>(lses.begin(), lses.end()), {out, lse},
        Layout::bhsd);
  const std::vector<double> expected_out = out.values(), expected_lse = lse.values();
  merge_on_device(outs, lses, out.filled(9), lse.filled(9));
  EXPECT_TRUE(same_bits(out.values(), expected_out));
  EXPECT_TRUE(same_bits(lse.values(), expected_lse));
}

/// In layout bshd. It has scales if its type is one of codes.
struct TestPool {
  Role role;
  Array data;
  std::optional<Array> scales{};

  [[nodiscard]] Pool pool() const {
    if (!scales) return {data};
    return Quantized{data.dtype == DType::int8 ? Format::int8 : Format::fp8_e4m3, role, Layout::bshd, data, scales};
  }
};

/// The same seed gives the same pool.
TestPool random_pool(Role role, std::uint64_t seed, const std::vector<int64_t>& shape) {
  Random random(hash(seed, static_cast<int>(role)));
  const auto scramble = [&] { return random.one_in(2) ? 0 : random.bits(); };
  const DType dtype = random.pick({kKernelTypes[seed % 3], DType::int8, DType::float8_e4m3});
  TestPool pool{role, Array(dtype, shape, scramble()).filled(1)};
  if (dtype != DType::int8 && dtype != DType::float8_e4m3) return pool;
  std::vector<int64_t> scales{shape[0], shape[1], shape[2], 1};
  std::fill_n(scales.begin(), random.pick({0, 0, 2, 3}), 1);
  pool.scales = Array(kKernelTypes[random.between(0, 2)], scales, scramble()).filled([](const Index& i) {
    return (i[2] % 2 == 0 ? 0.03 : -0.03) * static_cast<double>(i[2] + 1);
  });
  return pool;
}

void write_on_device(const std::vector<Array>& tokens, const std::vector<TestPool>& pools, const Array& slots) {
  DeviceCopies copies;
  std::vector<PoolWrite> writes;
  for (std::size_t side = 0; side < pools.size(); ++side) {
    const Pool pool = pools[side].pool();
    writes.push_back({"a pool", heads_view("k", copies.copy_of(tokens[side]), Layout::thd, kGpu),
                      writable(input_view("a pool", copies.copy_of(pool), Layout::bshd, kGpu)),
                      pool.quantized && fits_scales(*pool.quantized)});
  }
  cuda_backend().write_kv(writes, exact_view("slots", copies.copy_of(slots), Shape(slots), kGpu), 0, nullptr);
  for (const TestPool& pool : pools) {
    copies.copy_back(pool.data);
    if (pool.scales) copies.copy_back(*pool.scales);
    EXPECT_TRUE(pool.data.gaps_untouched());
  }
}

/// Rows are tiny or huge, some are not finite, and many tokens share a slot or have none.
TEST(CudaWriteKv, RandomWritesGiveTheCodesAndScalesOfTheCpu) {
  for (const std::uint64_t seed : seeds(90)) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const int64_t count = random.pick({1, 5, 33, 70}), pages = random.between(1, 5),
                  page_size = random.pick({1, 5, 16});
    std::vector<Array> tokens;
    std::vector<TestPool> actual, expected;
    for (const Role role : {Role::k, Role::v}) {
      if (role == Role::v && random.one_in(4)) continue;
      const int64_t heads = random.between(1, 2), width = random.pick({3, 64, 70, 136});
      for (auto* pools : {&actual, &expected})
        pools->push_back(random_pool(role, seed, {pages, page_size, heads, width}));
      tokens.push_back(Array(kKernelTypes[random.between(0, 2)], {count, heads, width}, random.one_in(2) ? 0 : seed)
                           .filled([&](const Index& i) {
                             constexpr double kSizes[] = {1, 1, 1, 0, 1e-6, 1e-41, 1e4, 1e38};
                             return random.one_in(400) ? random.pick<double>({NAN, -kInfinity})
                                                       : kSizes[(i[0] + seed) % 8] * normal(random.bits());
                           }));
    }
    const Array slots = Array(random.pick({DType::int32, DType::int64}), {count}).filled([&](const Index&) {
      return random.between(-2, pages * page_size - 1);
    });
    const bool latent = tokens.size() == 1;
    write_kv(tokens[0], latent ? std::nullopt : std::optional<Tensor>(tokens[1]), expected[0].pool(),
             latent ? std::nullopt : std::optional(expected[1].pool()), slots);
    const WithSettings settings({.seed = seed});
    write_on_device(tokens, actual, slots);
    for (std::size_t side = 0; side < actual.size(); ++side) {
      EXPECT_TRUE(each_within(actual[side].data, expected[side].data, 0)) << name_of(actual[side].data.dtype);
      const std::optional<Array>&got = actual[side].scales, &wanted = expected[side].scales;
      EXPECT_TRUE(!got || !wanted || same_bits(got->values(), wanted->values()));
    }
  }
}

/// Every float16 there is, under a scale of 1: so also every tie between two codes.
TEST(CudaWriteKv, EveryValueGetsTheCodeOfTheCpu) {
  const Array tokens(DType::float16, {64, 1, 1024});
  for (int bits = 0; bits < 1 << 16; ++bits)
    write(tokens.at({bits / 1024, 0, bits % 1024}), static_cast<std::uint16_t>(bits));
  const Array slots = Array(DType::int32, {64}).filled([](const Index& i) { return i[0]; });
  for (const DType dtype : {DType::int8, DType::float8_e4m3}) {
    const TestPool pool{Role::k, Array(dtype, {1, 64, 1, 1024}), array_of(DType::float32, {1, 1, 1, 1}, {1})};
    write_kv(tokens, std::nullopt, pool.pool(), std::nullopt, slots);
    const std::vector<double> expected = pool.data.values();
    std::ignore = pool.data.filled(1);
    write_on_device({tokens}, {pool}, slots);
    EXPECT_TRUE(pool.data.values() == expected) << name_of(dtype);
  }
}

TEST(CudaWriteKv, ASlotBeyondThePoolIsSkipped) {
  const TestPool pool{Role::k, Array(DType::float32, {2, 2, 1, 1}).filled(0)};
  write_on_device({array_of(DType::float32, {4, 1, 1}, {1, 2, 3, 4})}, {pool},
                  array_of(DType::int64, {4}, {4, 3, 0x1p32 + 1, -0x1p32}));
  EXPECT_EQ(pool.data.values(), (std::vector<double>{0, 0, 0, 2}));
}

}  // namespace serving_tests
}  // namespace fourstroke::test
