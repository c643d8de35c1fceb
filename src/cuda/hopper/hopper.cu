// The prefill kernel for sm_90a, after FlashAttention-3. One block stays on each SM and draws task after task. It uses
// warp specialization: a producer warpgroup only moves data, and two or three consumers only compute. At head_dim 128:
//
//     global memory   producer     shared memory, 160 KiB                each consumer's registers, 232 a thread
//     Q ───────────── TMA ───────▶ 64 rows for each consumer ─┬─ wgmma ─▶ S: 64 ─ V1 ─▶ P: 32
//     K ───────────── TMA ───────▶ 2 tiles of 128 keys ───────┘                         │
//     V ───────────── TMA ───────▶ 2 tiles of 128 keys ────────────────────────── wgmma ┴─▶ O: 64 ─▶ out
//
// In a cycle, an SM of the H100 does 4,096 FLOPs on its tensor cores, but only 16 exponentials. For 64 rows and a tile
// of 128 keys, C1 and C2 take 1,024 cycles and the exponentials of V1 take 512: half as long again, unless they
// overlap. So the consumers play ping-pong, and each also runs C2 one tile behind C1:
//
//     tensor cores   | A: C1 t | A: C2 t-1 | B: C1 t | B: C2 t-1 | A: C1 t+1 | A: C2 t |
//     consumer A               | V1 t            | V2 |                      | V1 t+1 ...
//     consumer B     ... V1 t-1 | V2 |               | V1 t            | V2 |
//
// That keeps S, P and O in registers all at once, which bounds the keys in a tile. At head_dim 64 the exponentials take
// as long as the products, so there are three consumers. plan/cuda/hopper_tiles.h lists the shapes.
//
// With pages, the producer copies with cp.async in place of the TMA. The consumers see no difference.
#include <algorithm>

#include "core/error.h"
#include "cuda/hopper/consumer.h"
#include "cuda/hopper/gather_producer.h"
#include "cuda/hopper/tma_producer.h"
#include "cuda/launchers.h"
#include "cuda/ptx/launch.h"

namespace fourstroke::cuda {
namespace hopper {
namespace {

template <DType kType, class Pipeline>
FOURSTROKE_KERNEL((1 + Pipeline::kConsumers) * kWarpgroup, 1)
attend(FOURSTROKE_GRID_CONSTANT Arguments arguments) {
  // An SM's 65,536 registers are 512 for each thread of one warpgroup. The warpgroups start with equal shares of those,
  // and the producer gives most of its own to the consumers.
  constexpr int kProducerRegisters = Pipeline::kConsumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = Pipeline::kConsumers == 2 ? 232 : 160;
  const int warp = warp_uniform(ptx::thread_index() / 32);
  if (ptx::thread_index() == 0) {
    Pipeline::init(arguments.gathers ? GatherProducer<Pipeline>::kTaskReaders : TmaProducer<Pipeline>::kTaskReaders);
  }
  ptx::syncthreads();
  if (warp >= 4) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<kType, Pipeline>(arguments.params, warp / 4 - 1).run();
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (arguments.gathers) {
      GatherProducer<Pipeline>::run(arguments.params, warp);
    } else {
      TmaProducer<Pipeline>::run(arguments, warp);
    }
  }
}

/// The axes are column, head, token, origin and batch. The address of a row goes by token + origin, but the TMA
/// checks each axis by itself. So with the origin at a task's first key, earlier keys have a negative token, and arrive
/// as zeros without being read.
template <class Tile>
TensorView view_of(const Params& params, const Rows& rows, int tokens, int heads, int box_heads) {
  const int batch = params.cu_seqlens_q.data != nullptr ? 1 : params.batch;
  const int extents[] = {heads, tokens, tokens, batch};
  const int64_t strides[] = {rows.strides[2], rows.strides[1], rows.strides[1], rows.strides[0]};
  TensorView view{.data = rows.data, .extents = {static_cast<uint64_t>(rows.width)}};
  view.box = {Tile::kSlabColumns, static_cast<uint32_t>(box_heads), static_cast<uint32_t>(Tile::kRows / box_heads), 1,
              1};
  for (int axis = 0; axis < 4; ++axis) {
    view.extents[axis + 1] = extents[axis];
    view.strides[axis] = extents[axis] > 1 ? strides[axis] : 16;
  }
  return view;
}

/// Launches the row of kTiles that the plan chose.
template <int kShape = 0>
void launch_tiles(const Launch& launch) {
  constexpr Tiles kThis = kTiles[kShape];
  const Params& params = launch.params;
  if constexpr (kShape + 1 < std::size(kTiles)) {
    if (launch.width != kThis.width || params.schedule.block_keys != kThis.keys)
      return launch_tiles<kShape + 1>(launch);
  }
  using Planned = Pipeline<kShape>;
  const int kv_heads = params.heads / params.group;
  const auto q =
      view_of<typename Planned::Q>(params, params.q, params.q_tokens, params.heads, params.heads_per_task.value);
  const auto k = view_of<typename Planned::K>(params, params.kv[0], params.kv_tokens, kv_heads, 1);
  const auto v = view_of<typename Planned::V>(params, params.kv[1], params.kv_tokens, kv_heads, 1);
  const bool mapped = params.block_table.data == nullptr && params.kv_capacity > 0 && q.fits_a_map() &&
                      k.fits_a_map() && v.fits_a_map();
  const auto map_of = [&](const TensorView& view) {
    return mapped ? ptx::tensor_map_encode_tiled(view) : ptx::TensorMap{};
  };
  const Arguments arguments{map_of(q), map_of(k), map_of(v), params, !mapped};
  ptx::reset_counter(params.workspace, launch.stream);
  ptx::launch(params.q.dtype == DType::float16 ? attend<DType::float16, Planned> : attend<DType::bfloat16, Planned>,
              {std::min(launch.sms, params.schedule.tasks), kThis.threads(), kThis.shared_bytes()}, launch.stream,
              arguments);
}

void check_vectorized(const char* name, const Rows& rows) {
  if (!rows.vectorized)
    fail(name, " has rows that are not dense and aligned to 16 bytes, as the hopper kernel expects");
}

}  // namespace
}  // namespace hopper

void FOURSTROKE_CUDA_BUILD::launch_hopper(const Launch& launch) {
  const Params& params = launch.params;
  hopper::check_vectorized("q", params.q);
  hopper::check_vectorized("out", params.out);
  if (params.kv_capacity > 0) {
    hopper::check_vectorized("k", params.kv[0]);
    hopper::check_vectorized("v", params.kv[1]);
  }
  hopper::launch_tiles(launch);
}

}  // namespace fourstroke::cuda
