// The CPU's entries in the kernel table.
#pragma once

#include "cpu/isa.h"
#include "plan/backend.h"

namespace fourstroke::cpu {

/// `isa` must outlive the backend and its plans.
Backend backend(const Isa& isa);

}  // namespace fourstroke::cpu
