// The twin of src/cuda/ptx/counter.h. Blocks run one after another, so the first to run draws all that is left.
#pragma once

#include "cuda/ptx/memory.h"

namespace fourstroke::cuda::ptx {

inline void reset_counter(void* counter, void* /*stream*/) { st_global(counter, 0); }

inline int atom_add(void* counter, int value) {
  emulator::stall();
  const int before = ld_global<int>(counter);
  st_global(counter, before + value);
  return before;
}

}  // namespace fourstroke::cuda::ptx
