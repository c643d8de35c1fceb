// A MaskMod and a ScoreMod that depend on every coordinate of a pair.
#pragma once

#include <cmath>

#include "core/numbers.h"
#include "fourstroke/mods.h"

namespace fourstroke::test {

template <class Visit>
void for_each_pair(const ScoreTile& tile, const Visit& visit) {
  for (std::size_t row = 0; row < tile.heads.size(); ++row) {
    for (std::size_t key = 0; key < tile.keys.size(); ++key) visit(row, key, tile.at(row, key));
  }
}

/// Hides runs of keys, so that tiles are trimmed and skipped, and single keys between them.
struct BandedMask final : MaskMod {
  bool mask(const ScoreTile& tile, float* bias) override {
    if (tile.keys.back() < 20) return false;
    for_each_pair(tile, [&](std::size_t row, std::size_t place, std::int64_t at) {
      const std::int64_t key = tile.keys[place];
      const bool hidden =
          (key + tile.queries[row] / 4) / 90 % 3 == 1 || (key + tile.heads[row] + tile.sequence) % 7 == 0;
      bias[at] = hidden && key >= 20 ? -kInfinity : 0;
    });
    return true;
  }
};

struct WavyScore final : ScoreMod {
  static float gain(const ScoreTile& tile, std::size_t row, std::size_t key) {
    const std::int64_t mixed =
        tile.sequence + tile.heads[row] + 2 * (tile.queries[row] + tile.q_offset) + tile.keys[key];
    return 0.5F + static_cast<float>(mixed & 3) / 8;
  }

  void modify(const ScoreTile& tile, float* scores) override {
    for_each_pair(tile, [&](std::size_t row, std::size_t key, std::int64_t at) {
      scores[at] =
          tile.keys[key] % 29 == 5 ? -kInfinity : gain(tile, row, key) * scores[at] + std::tanh(scores[at]) / 8;
    });
  }

  void differentiate(const ScoreTile& tile, const float* scores, float* gradients, bool /*accumulate*/) override {
    for_each_pair(tile, [&](std::size_t row, std::size_t key, std::int64_t at) {
      gradients[at] *= gain(tile, row, key) + (1 - std::tanh(scores[at]) * std::tanh(scores[at])) / 8;
    });
  }
};

inline BandedMask banded_mask;
inline WavyScore wavy_score;

}  // namespace fourstroke::test
