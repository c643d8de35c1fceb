// Runs key_mass() on the CPU.
#pragma once

#include "core/softmax_state.h"
#include "cpu/isa.h"
#include "fourstroke/runtime.h"

namespace fourstroke::cpu {

/// One of the two sweeps of kernels/key_mass.h, for one task.
struct KeyMassSweep {
  SoftmaxState* states;  ///< Of the task's rows. The first sweep writes them.
  MutableTable mass;     ///< [batch, head, key]. Absent in the first sweep; the second adds to it.
};

void run_key_mass(const Isa& isa, const Chip& chip, const Problem& problem, const Operands& operands,
                  const MutableTable& mass, Executor& executor);

}  // namespace fourstroke::cpu
