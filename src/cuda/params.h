// What every kernel is launched with: plain data, passed by value. So a call copies nothing to the device, and a CUDA
// graph that captures it holds all that it needs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/position.h"
#include "fourstroke/tensor.h"
#include "plan/cuda/schedule.h"

namespace fourstroke::cuda {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

/// Divides a number below 2^31 with a multiplication and a shift.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1U << 31;
  int shift = 31;
};

/// A tensor of up to four axes, with strides in bytes. An absent one has no data.
struct Array {
  std::byte* data = nullptr;
  int64_t strides[kMaxRank] = {};
  DType dtype = DType::float32;
};

/// q, k, v or out, indexed [batch or page, token, head, column]. Packed, the batch stride is 0.
struct PlainRows : Array {
  int width = 0;
  /// Rows are dense, and made of aligned vectors of 8 elements. Others are moved an element at a time.
  bool vectorized = false;
};

struct Rows : PlainRows {
  Array scales;  ///< Of 8-bit codes: [batch or page, token, head].
};

struct Params {
  Schedule schedule;
  Rows q, kv[2], out;  ///< kv[0] is K, and kv[1] is V.
  Array lse;           ///< [batch, head, token]
  /// The workspace, aligned to 256 bytes. With split keys: [task, row, schedule.partial_floats].
  float* workspace = nullptr;

  int batch = 0, heads = 0, group = 1;
  int q_tokens = 0, kv_tokens = 0;  ///< The extents of the token axes.
  int max_q_len = 0, kv_capacity = 0;
  Divisor heads_per_task;
  /// Nothing has checked what these hold: kernels clamp every value.
  Array cu_seqlens_q, cu_seqlens_k, kv_lens, kv_starts, q_offsets, block_table;
  bool has_q_offset = false;
  int64_t q_offset = 0;
  Divisor page_size;
  int pool_pages = 0;
  bool plain_tiles = false;  ///< K and V are neither paged nor quantized, and lie in vectors.

  PositionRule position_rule;
  float scale = 1, softcap = 0;
  /// Scores need nothing but a positive scale. That does not change which is largest, so it waits for the exponential.
  bool plain_scores = true;
  float deferred_scale = 1;  ///< What a kernel's scores have yet to be multiplied by: the scale if plain, otherwise 1.
  Array mask;                ///< [batch, head, query, key]
  Array alibi_slopes;        ///< [batch, head]
  Array sinks;               ///< [head]
};

/// Of a block, in the kernels where a warp takes a whole row.
inline constexpr int kRowsInBlock = 4;

/// One for each lane of a warp.
inline constexpr int kMostParts = 32;

struct MergeParams {
  PlainRows outs[kMostParts], out;
  Array lses[kMostParts], lse;  ///< [batch, head, token]
  int parts = 0, tokens = 0, heads = 0;
  int rows = 0;  ///< batch * tokens * heads
};
static_assert(sizeof(MergeParams) <= 4096, "CUDA 12.0 passes no more to a kernel");

/// K or V in write_kv(). A latent cache has a V without heads.
struct PoolSide {
  PlainRows tokens;
  Rows pool;
  int heads = 0;
  bool fits_scales = false;
};

struct WriteParams {
  PoolSide sides[2];
  Array slots;  ///< Nothing has checked these: one that is out of range is skipped.
  int tokens = 0, capacity = 0;
  Divisor page_size;
  int owners = 0;  ///< Groups of warps that share out the slots.
};

}  // namespace fourstroke::cuda
