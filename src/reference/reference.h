// Plain float64 attention: the specification that every kernel is tested against.
#pragma once

#include "plan/backend.h"

namespace fourstroke::reference {

/// One row at a time, each rule as the manual words it. Shares no logic with the kernels.
void attend(const Problem& problem, const Operands& operands);

/// Only the rows for which wanted(batch, query, head) holds. It leaves the others alone.
using RowFilter = std::function<bool(int64_t, int64_t, int64_t)>;
void attend(const Problem& problem, const Operands& operands, const RowFilter& wanted);

Backend backend();

}  // namespace fourstroke::reference
