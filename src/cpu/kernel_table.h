// The kernels that each instruction set provides. kernels/kernels.cpp fills the table in.
#pragma once

#include <span>

#include "cpu/projection.h"
#include "cpu/task.h"

namespace fourstroke::cpu {

/// Finished results over disjoint keys, and where their merge goes.
struct Merge {
  std::span<const Heads> outs;
  std::span<const Table> lses;
  Output out;
  MutableTable lse;
};

struct BackwardTask;
struct KeyMassSweep;
struct Operations;

using TaskKernel = void (*)(const Task&);
using BackwardKernel = void (*)(const BackwardTask&, int64_t sequence, int64_t kv_head);
using KeyMassKernel = void (*)(const Task&, const KeyMassSweep&);

struct Kernels {
  int lanes;

  // Attention.
  TaskKernel prefill, integer_prefill, decode;
  const QuadProducts* quad_products;  ///< Null where they would be slower than decode's products in float32.
  BackwardKernel backward;
  KeyMassKernel key_mass;
  const Operations* operations;  ///< What programs are made of.

  // Merges: of the splits of a task's rows, and of a caller's results. Tokens are numbered through the whole batch.
  void (*join_partials)(const Task&, const float* later);
  TaskKernel write_partials;
  void (*merge_tokens)(const Merge&, Range tokens);

  // One row of any type or format, to float32 and back. See kernels/formats.
  void (*dequantize_row)(const Input&, Slot, int64_t head, float* to);
  void (*quantize_row)(const float* from, const Output&, Slot, int64_t head, std::optional<ScaleRule> own_scales);
  void (*extend_bounds)(const float* row, int64_t width, float* low, float* high);

  // Products without a softmax.
  void (*project)(const Projection&, float* scratch);
  float (*dot)(const float* a, const float* b, int64_t count);

  // The ceilings that benchmarks compare with. Each returns a value that depends on all of its work.
  float (*spin_fma)(int64_t flops);
  float (*spin_codes)(int64_t operations);
  float (*read_memory)(std::span<const std::byte> memory, int streams, bool prefetch);
};

/// What bfloat16 instructions add to an instruction set.
struct Bfloat16Kernels {
  TaskKernel prefill;
  TaskKernel decode;  ///< Null where the instructions need a whole panel of rows.
  BackwardKernel backward;
  KeyMassKernel key_mass;
  float (*spin)(int64_t flops);
  double gain;  ///< See Chip::bfloat16_gain.
};

}  // namespace fourstroke::cpu
