// The gradient of a captured tensor, to which all workers add.
#pragma once

#include <atomic>
#include <vector>

#include "core/numbers.h"
#include "cpu/program/operations.h"

namespace fourstroke::cpu {

/// Any pair may add to any element, so no division of the work keeps the workers apart. Each has a copy of a small
/// table, where they would collide all the time; a large one they share. The order of the sums depends on timing, so
/// they are float64, where that hardly ever reaches the bits of a float32.
class TableGradient {
 public:
  TableGradient() = default;
  TableGradient(std::int64_t size, int workers)
      : size_(size),
        shared_(workers > 1 && size * workers > kMostCopiedElements),
        sums_((shared_ ? 1 : workers) * stride()) {}

  /// Neighbouring pairs often have the same element, and are then summed first.
  void add(int worker, Words offsets, Words values, std::int64_t count) {
    std::atomic<double>* sums = sums_.data() + (shared_ ? 0 : worker * stride());
    std::uint32_t current = 0;
    double run = 0;
    for (std::int64_t n = 0; n < count; ++n) {
      const auto offset = read<std::uint32_t>(offsets.at(n));
      if (offset != current) {
        add(sums, current, run);
        current = offset;
        run = 0;
      }
      run += *values.at(n);
    }
    add(sums, current, run);
  }

  void write_to(float* gradient) const {
    for (std::int64_t n = 0; n < size_; ++n) {
      double sum = 0;
      for (std::int64_t at = n; at < std::ssize(sums_); at += stride())
        sum += sums_[at].load(std::memory_order_relaxed);
      write(gradient + n, static_cast<float>(sum));
    }
  }

 private:
  static constexpr std::int64_t kMostCopiedElements = 1 << 21;

  /// Two copies never share a cache line.
  [[nodiscard]] std::int64_t stride() const { return size_ + 16; }

  void add(std::atomic<double>* sums, std::uint32_t offset, double value) const {
    if (offset >= size_) return;
    double old = sums[offset].load(std::memory_order_relaxed);
    if (!shared_) return sums[offset].store(old + value, std::memory_order_relaxed);
    while (value != 0 && !sums[offset].compare_exchange_weak(old, old + value, std::memory_order_relaxed)) {
    }
  }

  std::int64_t size_ = 0;
  bool shared_ = false;
  std::vector<std::atomic<double>> sums_;
};

}  // namespace fourstroke::cpu
