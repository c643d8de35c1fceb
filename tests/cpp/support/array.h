// Tensors that own their memory and catch stray accesses to it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/view.h"

namespace fourstroke::test {

/// A NaN in every float type, and -1 as an integer.
inline constexpr std::byte kPoison{0xFF};

int64_t page_bytes();

/// Address space that costs nothing until it is used, and faults until allow() opens a part of it.
std::shared_ptr<std::byte> reserve(int64_t bytes);
/// Opens or closes the pages that a range of bytes touches.
void allow(void* first, int64_t bytes);
void forbid(void* first, int64_t bytes);

/// Poisoned bytes between two guard pages, one of which they touch.
struct GuardedBytes {
  GuardedBytes() = default;
  explicit GuardedBytes(int64_t size, bool guard_front = false);

  std::shared_ptr<std::byte> mapping;
  std::span<std::byte> bytes;
};

using Index = std::array<int64_t, kMaxRank>;

/// Starts out poisoned. Copies share their memory.
class Array : public MutableTensor {
 public:
  Array() = default;
  /// Contiguous if `scramble` is 0. Otherwise that seeds the order of axes, gaps, directions and alignment.
  Array(DType type, const std::vector<int64_t>& extents, std::uint64_t scramble = 0);

  [[nodiscard]] std::byte* at(const Index& index) const;
  /// 8-bit floats are read and written as their bytes.
  [[nodiscard]] double get(const Index& index) const;
  void set(const Index& index, double value) const;

  [[nodiscard]] Array filled(const std::function<double(const Index&)>& value) const;
  [[nodiscard]] Array filled(double value) const;
  /// The same memory, with one axis cut down.
  [[nodiscard]] Array slice(int axis, Range range) const;
  /// In row-major order.
  [[nodiscard]] std::vector<double> values() const;

  [[nodiscard]] bool untouched() const;
  /// Nothing but the elements was written.
  [[nodiscard]] bool gaps_untouched() const;

 private:
  void for_each(const std::function<void(const Index&)>& visit) const;

  GuardedBytes memory_;
};

Array array_of(DType type, const std::vector<int64_t>& extents, const std::vector<double>& values);
Array normal_array(DType type, const std::vector<int64_t>& extents, std::uint64_t seed);
/// int32, of one axis.
Array integers(const std::vector<int64_t>& values);

}  // namespace fourstroke::test
