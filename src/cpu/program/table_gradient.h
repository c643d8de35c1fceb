// The gradient of a captured tensor, to which all workers add.
#pragma once

#include <atomic>
#include <vector>

#include "core/checks.h"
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

  void add(Scatter scatter, int worker, Words offsets, Words values, std::int64_t count) {
    if (shared_) return add_runs<true>(sums_.data(), offsets, values, count);
    double* own = sums_.data() + worker * stride();
    const auto size = static_cast<std::int32_t>(std::min(size_, kMaxLength));
    if (!scatter(offsets, values, count, own, size)) add_runs<false>(own, offsets, values, count);
  }

  void write_to(float* gradient) const {
    for (std::int64_t n = 0; n < size_; ++n) {
      double sum = 0;
      for (std::int64_t at = n; at < std::ssize(sums_); at += stride()) sum += sums_[at];
      write(gradient + n, static_cast<float>(sum));
    }
  }

 private:
  static constexpr std::int64_t kMostCopiedElements = 1 << 21;

  /// Two copies never share a cache line.
  [[nodiscard]] std::int64_t stride() const { return size_ + 16; }

  /// Neighbouring pairs often have the same element, and are then summed first.
  template <bool Shared>
  void add_runs(double* sums, Words offsets, Words values, std::int64_t count) const {
    for (std::int64_t n = 0, size = size_; n < count;) {
      const auto offset = read<std::uint32_t>(offsets.at(n));
      double run = *values.at(n);
      while (++n < count && read<std::uint32_t>(offsets.at(n)) == offset) run += *values.at(n);
      if (offset >= size) continue;
      if (!Shared) sums[offset] += run;
      if (Shared && run != 0) std::atomic_ref(sums[offset]).fetch_add(run, std::memory_order_relaxed);
    }
  }

  std::int64_t size_ = 0;
  bool shared_ = false;
  std::vector<double> sums_;
};

}  // namespace fourstroke::cpu
