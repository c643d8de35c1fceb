// Runs a program on a tile. Each step is one loop over many pairs, so choosing the step costs next to nothing.
//
// A tile's inner axis is the one along which its pairs lie side by side: rows in prefill, keys in decode. It is padded
// to a power of two, the width. A value for the inner axis is then an array that simply repeats, and only a value for
// the outer axis has to be spread. Steps for rows, keys or nothing run once for the tile. Those for pairs run on one
// chunk of the outer axis after the other, which keeps all their values in L1.
#pragma once

#include <functional>
#include <memory>

#include "cpu/program/code.h"
#include "cpu/program/table_gradient.h"

namespace fourstroke::cpu {

/// One tile's work.
struct TileJob {
  const ScoreTile& tile;
  const float *scores, *gradients;  ///< Null reads as zeros.
  float* results;                   ///< May be one of those two.
  /// Whether the pair of a row and a key needs the program. Only then is a fault an error.
  std::function<bool(std::size_t, std::size_t)> matters;
  std::span<TableGradient> table_gradients{};  ///< Empty unless they are to be added to.
};

/// Belongs to one worker.
class alignas(128) Interpreter {
 public:
  /// `owner` names the mod in errors.
  Interpreter(const char* owner, const Program::Code& code, std::span<const Captured> captured);

  void run(const TileJob& job);

 private:
  /// Runs it on a range of the outer axis, and on all of the inner one.
  void run_step(std::size_t number, Range outer);
  void load_numbers(std::span<const int32_t> numbers, int64_t count, float* to) const;
  const float* load_pairs(const float* from, Range outer, float* to) const;
  void store_pairs(Words from, Range outer) const;
  /// After a step with faults: throws for the first that concerns a pair which needs the program.
  void raise_if_matters(const Step& step, Range outer, int64_t count) const;

  [[nodiscard]] float* slot(int32_t number) const;
  [[nodiscard]] bool is_outer(Varies varies) const { return varies == (rows_inner_ ? by_key : by_row); }

  const char* owner_;
  const Program::Code& code_;
  std::span<const Captured> captured_;
  std::shared_ptr<std::byte> memory_;
  std::vector<Words> values_;  ///< Of each step.

  // The tile at hand.
  const TileJob* job_ = nullptr;
  bool rows_inner_ = false;
  bool gapless_ = false;  ///< Whether its arrays lie as our values do, so that steps can use them in place.
  int64_t inner_ = 0, width_ = 0, outer_stride_ = 0;
};

}  // namespace fourstroke::cpu
