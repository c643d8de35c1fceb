// The instruction sets in this build, and which of them the CPU at hand can run.
#pragma once

#include <span>

#include "cpu/task.h"

namespace fourstroke::cpu {

struct Isa {
  const char* name;
  const char* verified;
  const Kernels* kernels;
  bool supported;
};

/// Fastest first.
std::span<const Isa> isas();

/// The fastest that the CPU supports, unless the environment variable FOURSTROKE_ISA names another.
const Isa& default_isa();

}  // namespace fourstroke::cpu
