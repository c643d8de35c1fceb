// Ascend C's number types and tensors.
#pragma once

#include <optional>

#include "ascend/model/program.h"
#include "plan/ascend/tiling_data.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

/// The kernels only move these, and leave all arithmetic to the pipes.
struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};
struct fp8_e4m3fn_t {
  uint8_t bits;
};
struct fp8_e8m0_t {
  uint8_t bits;
};

namespace fourstroke::ascend::model {

/// Where a tensor starts, and where it ends.
struct Address {
  Storage* storage = nullptr;
  uint64_t offset = 0, limit = 0;

  [[nodiscard]] Address plus(uint64_t bytes) const { return {storage, offset + bytes, limit}; }
};

Address local_address(Memory memory, uint64_t offset, uint64_t bytes);
Address global_address(const void* pointer, std::optional<uint64_t> bytes);
void read_scalar(const Address& address, void* value, uint64_t bytes, Site site);

enum class Type : uint8_t { int8, uint8, e4m3, float16, bfloat16, int32, float32 };

constexpr Type type_of(int8_t /*value*/) { return Type::int8; }
constexpr Type type_of(uint8_t /*value*/) { return Type::uint8; }
constexpr Type type_of(fp8_e4m3fn_t /*value*/) { return Type::e4m3; }
constexpr Type type_of(half /*value*/) { return Type::float16; }
constexpr Type type_of(bfloat16_t /*value*/) { return Type::bfloat16; }
constexpr Type type_of(int32_t /*value*/) { return Type::int32; }
constexpr Type type_of(float /*value*/) { return Type::float32; }

constexpr uint64_t bytes_of(Type type) { return type <= Type::e4m3 ? 1 : type <= Type::bfloat16 ? 2 : 4; }

/// Narrowing rounds to nearest, ties to even. Integers saturate, and E4M3 overflows to NaN.
void widen(Type type, const uint8_t* source, float* target, uint64_t count);
void narrow(Type type, const float* source, uint8_t* target, uint64_t count);

}  // namespace fourstroke::ascend::model

namespace AscendC {

namespace model = fourstroke::ascend::model;
using model::Site;

enum class TPosition : uint8_t { A1, B1, A2, B2, CO1, VECIN, VECOUT, VECCALC };

template <class T>
class LocalTensor {
 public:
  LocalTensor(TPosition position, uint32_t address, uint32_t count)
      : address_(model::local_address(memory_of(position), address, uint64_t{count} * sizeof(T))) {}
  explicit LocalTensor(const model::Address& address) : address_(address) {}

  LocalTensor operator[](uint32_t offset) const { return LocalTensor(address_.plus(uint64_t{offset} * sizeof(T))); }

  template <class Other>
  [[nodiscard]] LocalTensor<Other> ReinterpretCast() const {
    return LocalTensor<Other>(address_);
  }

  friend const model::Address& address_of(const LocalTensor& tensor) { return tensor.address_; }

 private:
  static constexpr auto memory_of(TPosition position) {
    using enum fourstroke::ascend::Memory;
    return std::array{l1, l1, l0a, l0b, l0c, ub, ub, ub}.at(static_cast<size_t>(position));
  }

  model::Address address_;
};

template <class T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* buffer) { address_ = model::global_address(buffer, std::nullopt); }
  void SetGlobalBuffer(T* buffer, uint64_t count) { address_ = model::global_address(buffer, count * sizeof(T)); }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor rest;
    rest.address_ = address_.plus(offset * sizeof(T));
    return rest;
  }

  [[nodiscard]] T GetValue(uint64_t offset, Site site = Site()) const {
    T value{};
    model::read_scalar(address_.plus(offset * sizeof(T)), &value, sizeof(T), site);
    return value;
  }

  friend const model::Address& address_of(const GlobalTensor& tensor) { return tensor.address_; }

 private:
  model::Address address_;
};

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
