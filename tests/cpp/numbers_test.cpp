// Number formats and elementary functions: first the scalar definitions, then each path's vector code.
#include <cmath>

#include "support/harness.h"

namespace fourstroke::test {
namespace {

struct FloatFormat {
  DType dtype;
  int fraction_bits, bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  [[nodiscard]] int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }
  /// By IEEE 754, with infinity's code read as one more step.
  [[nodiscard]] double magnitude(int code) const {
    const int exponent = code >> fraction_bits;
    const int fraction = code & ((1 << fraction_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0), std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr FloatFormat kFloatFormats[] = {{DType::float16, 10, 15, float16_to_float, float_to_float16},
                                         {DType::bfloat16, 7, 127, bfloat16_to_float, float_to_bfloat16}};

TEST(Formats, EveryCodeWidensExactly) {
  for (const FloatFormat& format : kFloatFormats) {
    for (int code = 0; code < 0x8000; ++code) {
      const double expected = code < format.infinity()    ? format.magnitude(code)
                              : code == format.infinity() ? kInfinity
                                                          : std::nan("");
      ASSERT_TRUE(same_bits({format.widen(code), format.widen(code | 0x8000)}, {expected, -expected})) << code;
    }
  }
}

TEST(Formats, EveryBoundaryRoundsToNearestEven) {
  for (const FloatFormat& format : kFloatFormats) {
    for (int code = 0; code < format.infinity(); ++code) {
      const auto tie = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
      for (const auto& [value, expected] : {std::pair{format.widen(code), code},
                                            {std::nextafter(tie, 0.0F), code},
                                            {tie, code + code % 2},
                                            {std::nextafter(tie, kInfinity), code + 1}}) {
        ASSERT_EQ(format.narrow(value), expected) << value;
        ASSERT_EQ(format.narrow(-value), expected | 0x8000) << value;
      }
    }
  }
}

TEST(Formats, OverflowAndNanSurviveNarrowing) {
  for (const FloatFormat& format : kFloatFormats) {
    EXPECT_EQ(format.narrow(std::numeric_limits<float>::max()), format.infinity());
    EXPECT_EQ(format.narrow(-kInfinity), format.infinity() | 0x8000);
    for (const std::uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFC00000U, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(nan))))) << nan;
    }
  }
}

class VectorCode : public KernelTest {};
FOURSTROKE_ON_EVERY_KERNEL(VectorCode);

/// Zero queries and keys, so that each output is the mean of its values. Key n holds `code + n` for every code.
Inputs every_code(DType dtype, int64_t keys) {
  Inputs inputs{Array(dtype, {256, 1, 1, 1}).filled(0), Array(dtype, {256, keys, 1, 1}).filled(0),
                Array(dtype, {256, keys, 1, 256})};
  for (int64_t code = 0; code < 0x10000; ++code) {
    for (int64_t key = 0; key < keys; ++key) {
      write(inputs.v.at({code / 256, key, 0, code % 256}), static_cast<std::uint16_t>(code + key));
    }
  }
  return inputs;
}

TEST_P(VectorCode, CarriesEveryCodeAndRoundsEveryTieToEven) {
  for (const FloatFormat& format : kFloatFormats) {
    for (const int keys : {1, 2}) {
      std::vector<double> expected(0x10000);
      for (int code = 0; code < 0x10000; ++code) {
        const float sum = format.widen(code) + (keys == 2 ? format.widen(code + 1) : 0.0F);
        expected[code] = format.widen(format.narrow(sum / static_cast<float>(keys) + 0.0F));
      }
      EXPECT_TRUE(same_bits(run(every_code(format.dtype, keys)).out.values(), expected)) << name_of(format.dtype);
    }
  }
}

constexpr int64_t kSamples = 2000;

Array samples(double least, double most) {
  return Array(DType::float32, {1, kSamples, 1, 1}).filled([=](const Index& i) {
    return least + (most - least) * (static_cast<double>(i[1]) + 0.5) / kSamples;
  });
}

// Scores of 0 and x with values of 0 and 1 give e^x / (1 + e^x).
TEST_P(VectorCode, ExponentialIsAccurate) {
  const Array zero_and_one = array_of(DType::float32, {1, 2, 1, 1}, {0, 1});
  const Inputs inputs{samples(-20, 0), zero_and_one, zero_and_one};
  const Result result = run(inputs);
  for (int64_t n = 0; n < kSamples; ++n) {
    const double x = inputs.q.get({0, n});
    // Half an ulp of x log2(e), which a path without FMA rounds, is a relative error of about 6e-8 |x|.
    ASSERT_NEAR(result.out.get({0, n}) * (1 + std::exp(-x)), 1, 4e-7 - 8e-8 * x) << x;
  }
}

// With one key, the lse is that key's score.
TEST_P(VectorCode, SoftCapIsAccurate) {
  const Array one = array_of(DType::float32, {1, 1, 1, 1}, {1});
  for (const double reach : {0.5, 12.0, 1e30}) {
    const Inputs inputs{samples(-reach, reach), one, one, {.softcap = 1}};
    const Result result = run(inputs);
    for (int64_t n = 0; n < kSamples; ++n) {
      const double x = inputs.q.get({0, n});
      ASSERT_NEAR(result.lse.get({0, 0, n}) / std::tanh(x), 1, 6e-7) << x;
    }
  }
}

TEST(LongSequences, KeepFloat32Accuracy) {
  Inputs inputs = make_inputs({.group = 2, .head_dim = 8, .v_head_dim = 8, .sequences = {{1, 1 << 17}}});
  // Values of one sign make the sums grow, and their rounding errors with them.
  inputs.v = inputs.v.filled([&](const Index& i) { return inputs.v.get(i) + 4; });
  const Result expected = exact(inputs);
  for (const auto& [path, kernel] : every_kernel()) {
    for (const char* splits : {"1", "64"}) {
      EXPECT_TRUE(matches(run(*path, inputs, {{"kernel", kernel}, {"kv_splits", splits}}), expected))
          << path->info.name << ", " << kernel << ", " << splits << " splits";
    }
  }
}

}  // namespace
}  // namespace fourstroke::test
