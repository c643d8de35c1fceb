// The table of kernels. This file is compiled once for each instruction set.
#include "cpu/kernels/backward/float_products.h"
#include "cpu/kernels/backward/kernel.h"
#include "cpu/kernels/ceilings.h"
#include "cpu/kernels/decode/decode.h"
#include "cpu/kernels/key_mass.h"
#include "cpu/kernels/prefill/float_products.h"
#include "cpu/kernels/prefill/integer_products.h"
#include "cpu/kernels/prefill/kernel.h"
#include "cpu/kernels/project.h"

namespace fourstroke::cpu::FOURSTROKE_ISA {

extern const Operations kOperations;  // program/operations.cpp
extern const Kernels kKernels;
const Kernels kKernels{
    .lanes = kLanes,
    .prefill = prefill<FloatProducts>,
    .integer_prefill = prefill<IntegerProducts>,
    .decode = decode,
    .quad_products = kPlainQuadProducts,
    .backward = backward<FloatBackwardProducts>,
    .key_mass = key_mass<FloatProducts>,
    .operations = &kOperations,
    .join_partials = join_partials,
    .write_partials = write_partials,
    .merge_tokens = merge_tokens,
    .dequantize_row = dequantize_row,
    .quantize_row = quantize_row,
    .extend_bounds = extend_bounds,
    .project = project,
    .dot = dot,
    .spin_fma = spin_fma,
    .spin_codes = spin_codes,
    .read_memory = read_memory,
};

}  // namespace fourstroke::cpu::FOURSTROKE_ISA
