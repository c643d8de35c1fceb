// Rotary position embedding, on rows of float32.
#pragma once

#include "core/operands.h"
#include "fourstroke/kv_cache.h"

namespace fourstroke::serving {

class Rotator {
 public:
  /// The tables must fit within `columns`, and rotate the first of them.
  Rotator(const Rotary& rotary, Range columns);

  void check_positions(Range positions) const;
  void rotate(int64_t position, float* row) const;

  /// Writes q, rotated by each query's position, to `rotated`.
  void rotate_queries(const Problem& problem, const Input& q, const Output& rotated, Executor& executor) const;

 private:
  Input cos_, sin_;
  int64_t first_column_;
  bool interleaved_;
};

}  // namespace fourstroke::serving
