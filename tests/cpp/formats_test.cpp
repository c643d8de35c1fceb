// The scalar definitions of the quantized formats, against their specifications.
#include "core/formats.h"

#include <gtest/gtest.h>

namespace fourstroke::test {
namespace {

float e4m3_by_definition(int code) {
  const int exponent = code >> 3 & 15;
  const auto fraction = static_cast<float>(code & 7);
  const float magnitude = exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return code < 128 ? magnitude : -magnitude;
}

TEST(QuantizedFormats, EveryE4m3CodeDecodesAndComesBack) {
  for (int code = 0; code < 256; ++code) {
    const float value = e4m3_to_float(code);
    if ((code & 0x7F) == kE4m3NaN) {
      EXPECT_TRUE(std::isnan(value));
      continue;
    }
    EXPECT_EQ(value, e4m3_by_definition(code));
    EXPECT_EQ(float_to_e4m3(value), code);
  }
}

TEST(QuantizedFormats, E4m3RoundsToNearestEvenAtEveryBoundary) {
  for (const int sign : {0, 0x80}) {
    for (int code = sign; code < sign + 0x7E; ++code) {
      const float middle = (e4m3_by_definition(code) + e4m3_by_definition(code + 1)) / 2;
      EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 0.0F)), code);
      EXPECT_EQ(float_to_e4m3(middle), code + code % 2);
      EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 2 * middle)), code + 1);
    }
  }
  EXPECT_EQ(float_to_e4m3(465), 0x7E);
  EXPECT_EQ(float_to_e4m3(-std::numeric_limits<float>::max()), 0xFE);
}

TEST(QuantizedFormats, EveryE8m0CodeIsItsPowerOfTwo) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(kE8m0[code], std::ldexp(1.0F, code - 127));
  EXPECT_TRUE(std::isnan(kE8m0[255]));
}

TEST(QuantizedFormats, MxScalesFollowTheirRuleAndDecodeToFiniteValuesInEveryBinade) {
  for (int exponent = -149; exponent < 128; ++exponent) {
    for (const float significand : {1.0F, 1.75F, std::nextafter(1.75F, 2.0F), std::nextafter(2.0F, 1.0F)}) {
      const float largest = std::ldexp(significand, exponent);
      EXPECT_EQ(mx_scale(largest, ScaleRule::floor), std::max(std::ilogb(largest) - 8 + 127, 0));
      EXPECT_EQ(mx_scale(largest, ScaleRule::ceil), std::max(std::ceil(std::log2(largest / 448.0)) + 127, 0.0));
      for (const ScaleRule rule : {ScaleRule::floor, ScaleRule::ceil}) {
        const float scale = kE8m0[mx_scale(largest, rule)];
        EXPECT_TRUE(is_finite(e4m3_to_float(encode_e4m3(largest, scale)) * scale)) << largest;
      }
    }
  }
  EXPECT_EQ(mx_scale(0, ScaleRule::ceil), 0);
}

TEST(QuantizedFormats, Int8RoundsToNearestEvenAndSaturates) {
  for (int quarters = -1200; quarters <= 1200; ++quarters) {
    const float steps = static_cast<float>(quarters) / 4;
    EXPECT_EQ(encode_int8(steps / 8, 0.125F, 0, -127), std::clamp(std::nearbyint(steps), -127.0F, 127.0F));
    EXPECT_EQ(encode_int8(steps / 8, 0.125F, -101, -128), std::clamp(std::nearbyint(steps) - 101, -128.0F, 127.0F));
  }
}

}  // namespace
}  // namespace fourstroke::test
