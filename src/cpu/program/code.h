// A program as the interpreter runs it: checked, sorted by how often each step has to run, and with its memory laid
// out.
#pragma once

#include <vector>

#include "core/range.h"
#include "cpu/program/operations.h"
#include "fourstroke/program.h"

namespace fourstroke::cpu {

/// What a value depends on, as bits. Most of a typical program depends on the row or the key alone, and so is computed
/// once for each row or key of a tile, not for each pair.
enum Varies : std::uint8_t { by_nothing = 0, by_row = 1, by_key = 2, by_pair = 3 };

struct Step {
  enum class Kind : std::uint8_t {
    operation,
    constant,
    sequence,
    head,
    query,
    key,
    score,
    gradient,
    read,
    accumulate,
    spread,  ///< Turns a value for each row or key into one for each pair.
  };

  Kind kind = Kind::operation;
  Varies varies = by_nothing;
  std::string_view name;
  Operation run = nullptr;
  int operand_count = 0;
  std::array<int32_t, 3> operands{};  ///< Earlier steps.
  int32_t immediate = 0;
  int32_t slot = 0;  ///< Where its value lies. Values for pairs take turns, so that they stay in L1.
};

}  // namespace fourstroke::cpu

struct fourstroke::Program::Code {
  const cpu::Operations* operations = nullptr;
  std::vector<cpu::Step> steps;  ///< The last gives the result.
  int32_t slots = 0;
};
