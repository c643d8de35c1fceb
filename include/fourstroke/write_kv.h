// Stores new tokens in pages that the caller owns.
#pragma once

#include "fourstroke/quantize.h"

namespace fourstroke {

/// Pages of K or V as attention() takes them, in memory that may be written.
struct Pool : Operand {
  Pool(const MutableTensor& values) : Operand(Tensor(values)) {}
  Pool(const Quantized& codes) : Operand(codes) {}
};

/// Whether write_kv() fits the pool's scales to new tokens, as it does MX scales and those that belong to one row. It
/// only reads a scale that several rows share.
bool fits_scales(const Quantized& pool);

/// Converts or quantizes k and v, both [T, Hkv, D], into the pools. Token t goes to slots[t], which is page * page_size
/// + offset. A negative slot skips its token, and of several tokens for one slot the last stays. A latent cache has
/// neither v nor v_pool.
///
/// On a CUDA device, the work is queued on `stream`, a cudaStream_t, and a slot beyond the pool is skipped too.
void write_kv(const Tensor& k, const std::optional<Tensor>& v, const Pool& k_pool, const std::optional<Pool>& v_pool,
              const Tensor& slots, Layout layout = Layout::bshd, Executor* executor = nullptr, void* stream = nullptr);

}  // namespace fourstroke
