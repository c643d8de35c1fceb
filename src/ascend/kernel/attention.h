// The attention kernel. An AI core is one cube core, which multiplies matrices, and two vector cores, which each take
// half of the rows. Together they take each tile of keys through the four strokes. docs/ascend.md explains the memories
// (GM, L1, L0A, L0B, L0C, UB) and the pipes that copy between them (MTE1, MTE2, MTE3, Fixpipe). On the 950:
//
//                 cube core                                               each vector core
//     GM          L1             L0A, L0B         L0C                     UB                          GM
//     Q, K ─MTE2─▶ Q, K ─MTE1─▶  C1: Q K^T ─────▶ S  ──── Fixpipe ──────▶ V1: P = exp(S - row_max) ─┐
//                  P ◀─────────────────────────────────────────── MTE3 ─────────────────────────────┘
//     V ────MTE2─▶ P, V ─MTE1─▶  C2: P V ───────▶ PV ──── Fixpipe ──────▶ V2: O = O * rescale + PV ─MTE3─▶ out
//
// The 910B has no path between the two kinds of core, so there S, P and PV pass through GM.
//
// The loop is FlashAttention-2's: a task keeps its rows, and divides by row_sum once. Every arrow ends in two or more
// slots that are used in ping-pong, and C2 trails C1 by up to three tiles, so that neither kind of core waits for the
// other.
//
// UB sets the shape. For a long prefill at head_dim 128, the planner takes 96 rows by 320 keys on the 950, so a vector
// core has 48 rows. In KiB, it holds S twice (120), PV twice (48), O (24), P on its way out (30), scratch (11) and the
// rows' state (15): all of its 248. The cube does 4,096 products a cycle, so C1 and C2 of that tile take 1,920 cycles.
// One pass of a vector core over its half of S takes 240. V1 makes six, and with its smaller steps and V2 that is a
// little longer than the products. So it is the vector cores that the cube waits for.
#pragma once

#include "ascend/kernel/cube_block.h"
#include "ascend/kernel/vector_block.h"

namespace fourstroke::ascend::kernel {

/// Each turn starts one tile and moves the earlier ones along. The pipeline does not empty between tasks.
template <class Arch, class Cube, class Vector>
__aicore__ inline void run_pipeline(const TilingData& tiling, const KernelArguments& arguments, uint32_t core,
                                    Cube& cube, Vector& vector) {
  const Schedule& schedule = tiling.schedule;
  TileStream<Arch> stream(tiling, arguments, core);
  Tile tiles[kTileRing];
  uint64_t started = 0;
  for (uint64_t loop = 0; loop <= started + schedule.v0_lead + schedule.v2_lag; ++loop) {
    // Before a stroke's first tile its number wraps around, which also puts it beyond `started`.
    const uint64_t for_c1 = loop - schedule.v0_lead;
    const uint64_t for_v1 = for_c1 - schedule.v1_lag;
    const uint64_t for_c2 = for_c1 - schedule.c2_lag;
    const uint64_t for_v2 = for_c1 - schedule.v2_lag;
    if (stream.next(tiles[loop % kTileRing])) vector.v0(tiles[started++ % kTileRing]);
    if (for_c1 < started) cube.c1(tiles[for_c1 % kTileRing]);
    if (for_v2 < started && schedule.v2_before_v1) vector.v2(tiles[for_v2 % kTileRing]);
    if (for_v1 < started) vector.v1(tiles[for_v1 % kTileRing]);
    if (for_c2 < started) cube.c2(tiles[for_c2 % kTileRing]);
    if (for_v2 < started && !schedule.v2_before_v1) vector.v2(tiles[for_v2 % kTileRing]);
  }
  cube.drain();
  vector.drain();
}

/// Launched with tiling.cores blocks.
template <class Traits>
__global__ __mix__(1, 2) void attention(KernelArguments arguments, TilingData tiling) {
  using Arch = typename Traits::Arch;
  AscendC::InitSocState();
  const int64_t saturation = Arch::stop_saturating();
  const auto block = static_cast<uint32_t>(AscendC::GetBlockIdx());
  if ASCEND_IS_AIC {
    CubeBlock<Traits> cube(tiling, arguments, block);
    DummyVectorBlock vector;
    run_pipeline<Arch>(tiling, arguments, block, cube, vector);
  }
  if ASCEND_IS_AIV {
    const uint32_t core = block / kVectorCores, half_index = block % kVectorCores;
    // Where each vector core has flags of its own, one that has no work can leave at once.
    if (Arch::kSyncMode != 4 || half_index < tiling.vector_cores) {
      DummyCubeBlock cube;
      VectorBlock<Traits> vector(tiling, arguments, core, half_index);
      run_pipeline<Arch>(tiling, arguments, core, cube, vector);
    }
  }
  PipeBarrier<PIPE_ALL>();
  Arch::restore_saturation(saturation);
}

}  // namespace fourstroke::ascend::kernel
