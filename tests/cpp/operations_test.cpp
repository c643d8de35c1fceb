// A program's vector operations agree on every kind of vector. The Python tests hold the default kind to PyTorch.
#include "cpu/program/operations.h"

#include "cpu/isa.h"
#include "support/harness.h"
#include "support/random.h"

namespace fourstroke::cpu {
// clang-format off
namespace portable { extern const Operations kOperations; }
namespace avx512_model { extern const Operations kOperations; }
// clang-format on
}  // namespace fourstroke::cpu

namespace fourstroke::test {
namespace {

using OperandWords = std::array<float, 256>;

std::vector<const cpu::Operations*> other_operations() {
  std::vector<const cpu::Operations*> all{cpu::default_isa().kernels->operations};
#ifdef FOURSTROKE_AVX512_MODELS
  all.push_back(&cpu::avx512_model::kOperations);
#endif
  return all;
}

/// Half are integers, small or of any size, and half are floats. An operation reads each as its own type.
OperandWords operand_words(std::uint64_t seed) {
  OperandWords words{};
  for (std::size_t n = 0; n < words.size(); ++n) {
    const auto bits = static_cast<int32_t>(hash(seed, n));
    words[n] = n % 2 == 0 ? static_cast<float>(4 * normal(hash(seed, n)))
                          : std::bit_cast<float>(n % 8 == 1 ? bits : bits % 40);
  }
  return words;
}

TEST(Operations, AgreeWithThePortableOnes) {
  const OperandWords a = operand_words(1), b = operand_words(2), c = operand_words(3);
  const auto results = [&](cpu::Operation run) {
    std::array<OperandWords, 2> out{};
    run({{a.data()}, {b.data()}, {c.data(), 15}, out[0].data(), std::ssize(a), 32, out[1].data()});
    return out;
  };
  for (const cpu::Operations* operations : other_operations()) {
    for (std::size_t place = 0; place < operations->named.size(); ++place) {
      const std::string_view name = operations->named[place].name;
      const auto actual = results(operations->named[place].run);
      const auto expected = results(cpu::portable::kOperations.named[place].run);
      // These have FMAs, which the portable vectors lack.
      const bool rounds = name == "exp" || name == "log" || name == "tanh";
      for (std::size_t n = 0; n < a.size(); ++n) {
        const float got = actual[0][n], wanted = expected[0][n];
        const bool same = read<int32_t>(&got) == read<int32_t>(&wanted) ||
                          (std::isnan(got) && std::isnan(wanted) && !name.starts_with("int"));
        EXPECT_TRUE(same || (rounds && std::abs(got - wanted) <= 4e-7 * std::abs(wanted))) << name << " at " << n;
        EXPECT_EQ(read<int32_t>(&actual[1][n]) < 0, read<int32_t>(&expected[1][n]) < 0) << name << " at " << n;
      }
    }
    EXPECT_EQ(results(operations->spread)[0][4 * 32 + 31], a[4]);
  }
}

TEST(Operations, GatherAndScatterAnyPatternOfOffsets) {
  constexpr int32_t kSize = 600;
  std::vector<float> table(kSize);
  for (int n = 0; n < kSize; ++n) table[n] = static_cast<float>(n);
  const auto* bytes = reinterpret_cast<const std::byte*>(table.data());
  for (const cpu::Operations* operations : other_operations()) {
    for (const int step : {-1, 0, 1, 2}) {
      OperandWords offsets{}, out{};
      std::vector<double> sums(kSize), expected(kSize);
      for (int n = 0; n < 256; ++n) write(&offsets[n], 40 + n / 16 + step * (n % 16));
      const cpu::OperationArguments arguments{{offsets.data()}, {}, {}, out.data(), 256, 0, nullptr};
      EXPECT_FALSE(operations->gather_words(arguments, bytes, 55));
      ASSERT_TRUE(operations->gather_words(arguments, bytes, kSize));
      EXPECT_EQ(operations->scatter({offsets.data()}, {table.data()}, 256, sums.data(), kSize), step != 2);
      for (int n = 0; n < 256; ++n) {
        EXPECT_EQ(out[n], read<int32_t>(&offsets[n]));
        expected[read<int32_t>(&offsets[n])] += step != 2 ? n : 0;
      }
      EXPECT_EQ(sums, expected);
    }
  }
}

}  // namespace
}  // namespace fourstroke::test
