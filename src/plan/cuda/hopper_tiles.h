// The tiles that the Hopper kernel is built for. docs/cuda-kernels.md derives them.
#pragma once

namespace fourstroke::cuda::hopper {

inline constexpr int kWarpgroup = 128;     ///< Threads.
inline constexpr int kConsumerRows = 64;   ///< Those of one wgmma.
inline constexpr int kStages = 2;          ///< Of K, and of V.
inline constexpr int kControlBytes = 512;  ///< For barriers and the queue of tasks.

struct Tiles {
  int width, v_width, consumers, keys;

  [[nodiscard]] constexpr int rows() const { return consumers * kConsumerRows; }
  [[nodiscard]] constexpr int threads() const { return (1 + consumers) * kWarpgroup; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return 2 * (rows() * width + kStages * keys * (width + v_width)) + kControlBytes;
  }
};

/// Narrowest first, and of equal widths the shortest first.
// clang-format off
inline constexpr Tiles kTiles[] = {
    // widths  consumers keys
    { 64,  64, 3,        128},
    { 96,  96, 2,        128},
    {128, 128, 2,        128},
    {128, 128, 2,        176},
    {192, 128, 2,        128},
    {256, 256, 2,         80},
};
// clang-format on

}  // namespace fourstroke::cuda::hopper
