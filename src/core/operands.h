// The tensors of one run of a problem.
#pragma once

#include "core/problem.h"

namespace fourstroke {

/// Query i of sequence b is q.row(b, q_begin + i, head); Problem::slot() locates a key.
struct Operands {
  Heads q, k, v;
  MutableHeads out;  ///< Any float type: internal callers keep partial results in float32.
  MutableTable lse;  ///< [batch, head, q_begin + i]
};

/// Checks the tensors against the problem, and every page id and key index that the run will use. Allocates nothing.
Operands bind(const Problem& problem, const Tensor& q, const Tensor& k, const Tensor& v, const Outputs& outputs);

/// Packed rows outside every sequence see no key: zeros, and an lse of -inf.
void clear_unowned_rows(const Problem& problem, const Operands& operands);

}  // namespace fourstroke
