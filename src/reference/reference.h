// Plain float64 attention: the specification that every kernel is tested against.
#pragma once

#include "plan/backend.h"

namespace fourstroke::reference {

/// One row at a time, each rule as the manual words it. Shares no logic with the kernels.
void attend(const Problem& problem, const Operands& operands);

Backend backend();

}  // namespace fourstroke::reference
