// The quantized formats, defined once for all backends. The functions have no branches that would keep a compiler from
// vectorizing a loop over them.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/numbers.h"
#include "fourstroke/quantize.h"

namespace fourstroke {

constexpr const char* name_of(Format format) {
  constexpr const char* kNames[] = {"mxfp8", "int8", "fp8_e4m3", "q8_0", "q4_0"};
  return kNames[static_cast<int>(format)];
}

constexpr const char* name_of(Role role) { return role == Role::q ? "q" : role == Role::k ? "k" : "v"; }

/// Values that share a scale in mxfp8, q8_0 and q4_0.
inline constexpr std::int64_t kScaleBlock = 32;

/// A block of q8_0 or q4_0 is a float16 scale followed by the codes. 0 for the other formats.
constexpr std::int64_t block_bytes(Format format) {
  return format == Format::q8_0 ? 2 + kScaleBlock : format == Format::q4_0 ? 2 + kScaleBlock / 2 : 0;
}

inline bool is_finite(float value) { return std::abs(value) < kInfinity; }

inline constexpr float kE4m3Max = 448;
inline constexpr std::uint8_t kE4m3NaN = 0x7F;

/// Moved into a float16, E4M3 keeps its subnormals and is 256 times too small.
inline float e4m3_to_float(std::uint8_t code) {
  const auto half = static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7);
  return (code & 0x7F) == kE4m3NaN ? std::numeric_limits<float>::quiet_NaN() : 256 * float16_to_float(half);
}

/// Rounds to nearest, ties to even, and saturates at `limit`. Not for NaN.
inline std::uint8_t float_to_e4m3(float value, float limit = kE4m3Max) {
  const float magnitude = std::min(std::abs(value), limit);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  const std::uint32_t normal = (bits - ((127U - 7U) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  // Floats from 2^14 up lie 2^-9 apart, as the subnormal codes do.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(magnitude + 0x1p14F) & 0x0F;
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 24 & 0x80;
  return static_cast<std::uint8_t>(sign | (magnitude < 0x1p-6F ? subnormal : normal));
}

/// 2^(code - 127); 255 is NaN.
constexpr float e8m0_to_float(std::uint8_t code) {
  return std::bit_cast<float>(std::uint32_t{code} << 23 | (code == 0 || code == 255 ? 0x400000U : 0U));
}

inline constexpr auto kE8m0 = [] {
  std::array<float, 256> table{};
  for (int code = 0; code < 256; ++code) table[code] = e8m0_to_float(static_cast<std::uint8_t>(code));
  return table;
}();

/// A code, scale or zero point.
inline double read_number(const void* address, DType dtype) {
  switch (dtype) {
    case DType::int8:
      return read<std::int8_t>(address);
    case DType::int32:
      return read<std::int32_t>(address);
    case DType::float8_e4m3:
      return e4m3_to_float(read<std::uint8_t>(address));
    case DType::float8_e8m0:
      return e8m0_to_float(read<std::uint8_t>(address));
    default:
      return read_float(address, dtype);
  }
}

/// The MX scale of a block whose largest finite magnitude is `largest`.
inline std::uint8_t mx_scale(float largest, ScaleRule rule) {
  // 448 is 1.75 * 2^8. This addend carries into the exponent if the significand is above 1.75.
  const std::uint32_t carry = rule == ScaleRule::ceil ? 0x1FFFFF : 0;
  return static_cast<std::uint8_t>(std::max((std::bit_cast<std::uint32_t>(largest) + carry) >> 23, 8U) - 8);
}

/// The code of `value` under a scale of either kind. What is not finite becomes NaN.
inline std::uint8_t encode_e4m3(float value, float scale) {
  // Under the largest MX scale, 2^120, a code of 256 would decode to infinity.
  const std::uint8_t code = float_to_e4m3(value / (scale == 0 ? 1 : scale), scale == 0x1p120F ? 240 : kE4m3Max);
  return is_finite(value) ? code : kE4m3NaN;
}

/// What is not finite becomes the code of 0, as does anything under a scale of 0 or NaN. A caller's may be negative.
inline std::int8_t encode_int8(float value, float scale, float zero_point, float least) {
  const float steps = std::clamp(is_finite(value) && std::abs(scale) > 0 ? value / scale : 0, -256.0F, 256.0F);
  const float rounded = steps + 0x1.8p23F - 0x1.8p23F;
  return static_cast<std::int8_t>(std::clamp(rounded + zero_point, least, 127.0F));
}

/// The least and the greatest finite value of a group, with 0 between them.
struct Bounds {
  float low = 0, high = 0;

  [[nodiscard]] float largest() const { return std::max(-low, high) + 0.0F; }
};

struct Affine {
  float scale = 0, zero_point = 0;
};

/// For int8 and fp8_e4m3.
inline Affine fit_scale(Bounds bounds, Format format, bool symmetric) {
  // Leaves room for a code to round up without decoding to infinity.
  constexpr float kLargest = 0.99F * std::numeric_limits<float>::max();
  bounds = {std::max(bounds.low, -kLargest), std::min(bounds.high, kLargest)};
  if (symmetric) return {bounds.largest() / (format == Format::int8 ? 127 : kE4m3Max), 0};
  const auto scale = static_cast<float>((double{bounds.high} - bounds.low) / 255);
  return {scale, scale == 0 ? 0 : std::min(std::nearbyint(-bounds.low / scale) - 128, 127.0F)};
}

/// A code may stand for a little more than the value that it replaces, and beyond 65504 that is infinity to a float16
/// result. So float16 values saturate at this magnitude before they are encoded.
constexpr float largest_safe_float16(Format format, bool asymmetric) {
  if (format == Format::mxfp8) return 240 * 256.0F;  // The next code stands for 65536.
  if (format == Format::q8_0) return 127 * 515.5F;   // The next float16 scale is 516.
  return asymmetric ? 65504 - 257.0F : kInfinity;    // Rounding the zero point shifts all codes by half a step.
}

/// One block of q8_0 or q4_0, byte for byte as ggml's reference makes it. Where that would overflow the float16 scale,
/// the scale and the codes saturate; a block with a value that is not finite becomes NaN.
template <Format Kind>
[[gnu::always_inline]] inline void encode_block(const float* values, std::byte* block) {
  std::int32_t largest = 0;
  for (int n = 0; n < kScaleBlock; ++n)
    largest = std::max(largest, std::bit_cast<std::int32_t>(values[n]) & 0x7FFFFFFF);
  auto extreme = std::bit_cast<float>(largest);
  if (!is_finite(extreme)) {
    std::fill_n(block, block_bytes(Kind), std::byte{0});
    return write(block, float_to_float16(std::numeric_limits<float>::quiet_NaN()));
  }
  if (Kind == Format::q4_0)
    extreme = *std::find_if(values, values + kScaleBlock, [=](float x) { return std::abs(x) == extreme; });
  const float scale = std::clamp(extreme / (Kind == Format::q8_0 ? 127.0F : -8.0F), -65504.0F, 65504.0F);
  const float inverse = is_finite(1 / scale) ? 1 / scale : 0;
  std::int32_t codes[kScaleBlock];
  for (int n = 0; n < kScaleBlock; ++n) {
    const float steps = values[n] * inverse;
    // With the float just below 1/2, truncation rounds ties away from zero.
    codes[n] = static_cast<std::int32_t>(Kind == Format::q8_0
                                             ? std::clamp(steps + std::copysign(0.49999997F, steps), -127.0F, 127.0F)
                                             : std::clamp(steps + 8.5F, 0.0F, 15.0F));
  }
  write(block, float_to_float16(scale));
  for (int n = 0; n < block_bytes(Kind) - 2; ++n) {
    block[2 + n] = static_cast<std::byte>(Kind == Format::q8_0 ? codes[n] : codes[n] | codes[n + kScaleBlock / 2] << 4);
  }
}

}  // namespace fourstroke
