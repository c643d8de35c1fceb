// Attention of the caller's own design: two callbacks on a tile of scores. docs/programmable.md has examples.
#pragma once

#include <cstdint>
#include <span>

#include "fourstroke/tensor.h"

namespace fourstroke {

/// Some rows of one sequence against some of its keys. An array for the tile has the pair of row r and key k at
/// at(r, k). One of the two strides is 1, and which depends on the kernel.
struct ScoreTile {
  static constexpr int kMaxRows = 256, kMaxKeys = 128;

  std::int64_t sequence = 0;
  std::int64_t q_offset = 0;                     ///< Query i stands at position i + q_offset.
  std::span<const std::int32_t> heads, queries;  ///< Of each row. Queries count from 0 within the sequence.
  std::span<const std::int32_t> keys;            ///< Ascending.
  std::int64_t row_stride = 0, key_stride = 0;
  /// What the masks and ALiBi are going to add: -infinity for a hidden pair. Null for a MaskMod, and if all are 0.
  const float* bias = nullptr;
  int worker = 0;  ///< Calls of one run that overlap in time have different workers.

  [[nodiscard]] std::int64_t at(std::size_t row, std::size_t key) const {
    return static_cast<std::int64_t>(row) * row_stride + static_cast<std::int64_t>(key) * key_stride;
  }
};

/// What both callbacks have in common. Several threads call them at once, a pair may come more than once, and they must
/// treat it alike whichever tile it comes in. If one throws, the call stops and throws the same; its outputs then hold
/// anything.
class Mod {
 public:
  virtual ~Mod() = default;
  /// Called before a run's first tile, on the caller's thread. ScoreTile::worker will be below `workers`.
  virtual void start(int /*workers*/) {}
};

/// Hides pairs before their scores are computed, so that hidden keys cost little. Give a block_mask as well, and the
/// blocks that it hides cost nothing.
class MaskMod : public Mod {
 public:
  /// Writes -infinity for each hidden pair and 0 for the others. Or it returns false, to say that it hides none.
  virtual bool mask(const ScoreTile& tile, float* bias) = 0;
};

/// Changes scores after the scale and the soft cap, and before the masks and ALiBi. A score of -infinity hides its key.
class ScoreMod : public Mod {
 public:
  virtual void modify(const ScoreTile& tile, float* scores) = 0;

  /// Multiplies each of `gradients` by the derivative of modify() at `scores`. A hidden pair has a gradient of 0. Each
  /// visible pair comes exactly once with `accumulate`: that is when to add to the gradients of the mod's parameters.
  virtual void differentiate(const ScoreTile& /*tile*/, const float* /*scores*/, float* /*gradients*/,
                             bool /*accumulate*/) {
    throw Error("score_mod has no differentiate(), which the backward pass needs");
  }
};

}  // namespace fourstroke
