// Compiled once for each instruction set.
#include "cpu/kernels/ceilings.h"
#include "cpu/kernels/few_rows.h"
#include "cpu/kernels/many_rows.h"

FOURSTROKE_ISA_BEGIN

extern const Kernels kKernels;
const Kernels kKernels{kLanes, few_rows, many_rows, merge_parts, merge_tokens, spin_fma, read_memory};

FOURSTROKE_ISA_END
