// The vector operations of a program, which each instruction set provides. kernels/program/ fills the table in.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace fourstroke::cpu {

/// An array of 32-bit words that may repeat: element n is data[n & wrap]. Its period is at least a vector.
struct Words {
  const float* data = nullptr;
  std::int64_t wrap = -1;

  [[nodiscard]] const float* at(std::int64_t n) const { return data + (n & wrap); }
};

struct OperationArguments {
  Words a, b, c;
  float* out;          ///< Apart from all three.
  std::int64_t count;  ///< Whole vectors.
  std::int32_t immediate;
  float* faults;  ///< Written only if there are any: a negative integer for each element that has no right result.
};

/// Returns whether there are faults.
using Operation = bool (*)(const OperationArguments&);

struct NamedOperation {
  std::string_view name;
  int operands;
  Operation run;
};

struct Operations {
  int lanes;
  std::span<const NamedOperation> named;
  Operation spread;  ///< Repeats each element of `a` `immediate` times, which are whole vectors.
};

/// Those of default_isa().
const Operations& default_operations();

}  // namespace fourstroke::cpu
