// The vector operations of a program, which each instruction set provides. kernels/program/ fills the table in.
#pragma once

#include <cstddef>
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
  float* out;          ///< Apart from all three, if there can be faults.
  std::int64_t count;  ///< Whole vectors.
  std::int32_t immediate;
  float* faults;  ///< Written only if there are any: a negative integer for each element that has no right result.
};

/// Returns whether there are faults.
using Operation = bool (*)(const OperationArguments&);

/// out = table[a]. Returns false, and reads nothing, unless all of `a` lie from 0 to below `size`.
using Gather = bool (*)(const OperationArguments&, const std::byte* table, std::int32_t size);

/// sums[a] += b, if `a` is in range and has one of the patterns of kernels/program/tables.h. Returns whether it has.
using Scatter = bool (*)(Words a, Words b, std::int64_t count, double* sums, std::int32_t size);

struct NamedOperation {
  std::string_view name;
  int operands;
  Operation run;
};

struct Operations {
  int lanes;
  std::span<const NamedOperation> named;
  Operation spread;  ///< Repeats each element of `a` `immediate` times, which are whole vectors.
  Gather gather_words, gather_bfloat16;
  Scatter scatter;
};

}  // namespace fourstroke::cpu
