// What a tensor map describes, in plain numbers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace fourstroke::cuda::hopper {

/// 16-bit elements on five axes, innermost first. A load brings one box, with zeros for what lies outside the extents.
struct TensorView {
  void* data = nullptr;
  std::array<std::uint64_t, 5> extents{};
  std::array<std::uint64_t, 4> strides{};  ///< In bytes, of all axes but the first.
  std::array<std::uint32_t, 5> box{};      ///< Its rows, of 64 or 128 bytes, are as long as the swizzle.

  /// A map takes no negative stride and no empty axis. The driver's manual does not promise a stride of 0 either.
  [[nodiscard]] bool fits_a_map() const {
    const auto fits = [](std::uint64_t stride) { return stride > 0 && stride < std::uint64_t{1} << 40; };
    return std::all_of(strides.begin(), strides.end(), fits) && std::count(extents.begin(), extents.end(), 0) == 0;
  }

  /// From the tensor's first byte to its end. The origin only repeats the token axis, and so does not count.
  [[nodiscard]] double bytes() const {
    double sum = 2.0 * static_cast<double>(extents[0]);
    for (const int axis : {1, 2, 4})
      sum += static_cast<double>(extents[axis] - 1) * static_cast<double>(strides[axis - 1]);
    return sum;
  }
};

/// Where a box begins on each axis. Any of these may lie outside, also below 0.
struct Corner {
  int column, head, token, origin, batch;
};

}  // namespace fourstroke::cuda::hopper
