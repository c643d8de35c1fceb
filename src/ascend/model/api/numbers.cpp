#include "ascend/model/api/numbers.h"

#include <functional>

#include "core/formats.h"

namespace fourstroke::ascend::model {
namespace {

template <class T, class Convert = std::identity>
void read_all(const uint8_t* source, double* target, uint64_t count, Convert convert = {}) {
  for (uint64_t i = 0; i < count; ++i) target[i] = convert(read<T>(source + i * sizeof(T)));
}

template <class Convert>
void write_all(const double* source, uint8_t* target, uint64_t count, Convert convert) {
  for (uint64_t i = 0; i < count; ++i) write(target + i * sizeof(convert(0.0)), convert(source[i]));
}

template <class T>
T low_bits(double value) {
  return std::abs(value) < 0x1p63 ? static_cast<T>(static_cast<int64_t>(value)) : 0;
}

uint8_t to_e4m3(double value) {
  constexpr double kLastThatRoundsDown = 464;
  return std::abs(value) <= kLastThatRoundsDown ? float_to_e4m3(static_cast<float>(value)) : kE4m3NaN;
}

}  // namespace

void widen(Type type, const uint8_t* source, double* target, uint64_t count) {
  switch (type) {
    case Type::int8:
      return read_all<int8_t>(source, target, count);
    case Type::uint8:
      return read_all<uint8_t>(source, target, count);
    case Type::e4m3:
      return read_all<uint8_t>(source, target, count, e4m3_to_float);
    case Type::int16:
      return read_all<int16_t>(source, target, count);
    case Type::uint16:
      return read_all<uint16_t>(source, target, count);
    case Type::float16:
      return read_all<uint16_t>(source, target, count, [](uint16_t bits) { return float16_to_float(bits); });
    case Type::bfloat16:
      return read_all<uint16_t>(source, target, count, [](uint16_t bits) { return bfloat16_to_float(bits); });
    case Type::int32:
      return read_all<int32_t>(source, target, count);
    case Type::uint32:
      return read_all<uint32_t>(source, target, count);
    default:
      return read_all<float>(source, target, count);
  }
}

void narrow(Type type, const double* source, uint8_t* target, uint64_t count) {
  switch (type) {
    case Type::int8:
    case Type::uint8:
      return write_all(source, target, count, low_bits<uint8_t>);
    case Type::e4m3:
      return write_all(source, target, count, to_e4m3);
    case Type::int16:
    case Type::uint16:
      return write_all(source, target, count, low_bits<uint16_t>);
    case Type::float16:
      return write_all(source, target, count, [](double value) { return float_to_float16(static_cast<float>(value)); });
    case Type::bfloat16:
      return write_all(source, target, count,
                       [](double value) { return float_to_bfloat16(static_cast<float>(value)); });
    case Type::int32:
    case Type::uint32:
      return write_all(source, target, count, low_bits<uint32_t>);
    default:
      return write_all(source, target, count, [](double value) { return static_cast<float>(value); });
  }
}

}  // namespace fourstroke::ascend::model
