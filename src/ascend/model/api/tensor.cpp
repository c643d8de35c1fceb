#include "ascend/model/api/tensor.h"

#include "core/formats.h"

namespace fourstroke::ascend::model {
namespace {

template <class T, class Convert>
void read_all(const uint8_t* source, float* target, uint64_t count, Convert convert) {
  for (uint64_t i = 0; i < count; ++i) target[i] = static_cast<float>(convert(read<T>(source + i * sizeof(T))));
}

template <class Convert>
void write_all(const float* source, uint8_t* target, uint64_t count, Convert convert) {
  for (uint64_t i = 0; i < count; ++i) write(target + i * sizeof(convert(0.0F)), convert(source[i]));
}

template <class T>
T to_integer(float value) {
  using Limits = std::numeric_limits<T>;
  return std::isnan(value) ? 0
                           : static_cast<T>(std::clamp<double>(std::nearbyint(value), Limits::min(), Limits::max()));
}

uint8_t to_e4m3(float value) {
  constexpr float kLastThatRoundsDown = 464;
  return std::abs(value) <= kLastThatRoundsDown ? float_to_e4m3(value) : kE4m3NaN;
}

}  // namespace

void widen(Type type, const uint8_t* source, float* target, uint64_t count) {
  switch (type) {
    case Type::int8:
      return read_all<int8_t>(source, target, count, std::identity());
    case Type::uint8:
      return read_all<uint8_t>(source, target, count, std::identity());
    case Type::e4m3:
      return read_all<uint8_t>(source, target, count, e4m3_to_float);
    case Type::float16:
      return read_all<uint16_t>(source, target, count, float16_to_float);
    case Type::bfloat16:
      return read_all<uint16_t>(source, target, count, bfloat16_to_float);
    case Type::int32:
      return read_all<int32_t>(source, target, count, std::identity());
    case Type::float32:
      return read_all<float>(source, target, count, std::identity());
  }
}

void narrow(Type type, const float* source, uint8_t* target, uint64_t count) {
  switch (type) {
    case Type::int8:
      return write_all(source, target, count, to_integer<int8_t>);
    case Type::uint8:
      return write_all(source, target, count, to_integer<uint8_t>);
    case Type::e4m3:
      return write_all(source, target, count, to_e4m3);
    case Type::float16:
      return write_all(source, target, count, float_to_float16);
    case Type::bfloat16:
      return write_all(source, target, count, float_to_bfloat16);
    case Type::int32:
      return write_all(source, target, count, to_integer<int32_t>);
    case Type::float32:
      return write_all(source, target, count, [](float value) { return value; });
  }
}

}  // namespace fourstroke::ascend::model
