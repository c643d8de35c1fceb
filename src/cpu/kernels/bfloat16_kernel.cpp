// The kernels on bfloat16 instructions. This file is compiled once for each kind of them.
#include "cpu/kernel_table.h"
#include "cpu/kernels/backward/bfloat16_products.h"
#include "cpu/kernels/backward/kernel.h"
#include "cpu/kernels/key_mass.h"
#include "cpu/kernels/prefill/bfloat16_products.h"
#include "cpu/kernels/prefill/kernel.h"

#ifdef FOURSTROKE_DOT_PAIRS
#include "cpu/kernels/decode/pair_reader.h"
#endif

FOURSTROKE_ISA_BEGIN

#ifdef FOURSTROKE_DOT_PAIRS
constexpr auto kDecode = decode_pairs;
#else
constexpr auto kDecode = nullptr;
#endif

void bfloat16_prefill(const Task& task) {
  [[maybe_unused]] const MatrixEngine engine;
  prefill<Bfloat16Products>(task);
}

void bfloat16_backward(const BackwardTask& pass, int64_t sequence, int64_t kv_head) {
  [[maybe_unused]] const MatrixEngine engine;
  backward<Bfloat16BackwardProducts>(pass, sequence, kv_head);
}

void bfloat16_key_mass(const Task& task, const KeyMassSweep& sweep) {
  [[maybe_unused]] const MatrixEngine engine;
  key_mass<Bfloat16Products>(task, sweep);
}

float spin_bfloat16(int64_t flops) { return MatrixEngine().spin(flops); }

extern const Bfloat16Kernels kBfloat16Kernels;
const Bfloat16Kernels kBfloat16Kernels{.prefill = bfloat16_prefill,
                                       .decode = kDecode,
                                       .backward = bfloat16_backward,
                                       .key_mass = bfloat16_key_mass,
                                       .spin = spin_bfloat16,
                                       .gain = kMatrixGain};

FOURSTROKE_ISA_END
