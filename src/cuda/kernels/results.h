// The end of a task: joins the warps that shared its keys, and writes a whole or a partial result.
#pragma once

#include "cuda/kernels/fours.h"
#include "cuda/kernels/geometry.h"
#include "cuda/kernels/rows.h"

namespace fourstroke::cuda {

template <class G>
struct Results {
  const Params& params;
  const Task& task;
  Softmax (&softmax)[G::kFragments];
  typename G::O (&o)[G::kFragments];

  /// Overwrites Q and the ring in shared memory.
  FOURSTROKE_DEVICE void write() const {
    FOURSTROKE_UNROLL
    for (Softmax& state : softmax) {
      state.row_sum[0] = quad_sum(state.row_sum[0]);
      state.row_sum[1] = quad_sum(state.row_sum[1]);
    }
    ptx::cp_async_wait_group<0>();
    ptx::syncthreads();
    if constexpr (G::kKeyWarps > 1) join_key_warps();
    const bool holds_result = G::key_warp() == 0;
    if (task.splits > 1) {
      if (holds_result) write_partial();
      return;
    }
    if (holds_result) stage_rows();
    ptx::syncthreads();
    write_rows();
  }

 private:
  static FOURSTROKE_DEVICE bool is_first_of_row() { return G::warp_column() + G::own_column() == 0; }

  /// Warps that shared a tile's keys each hold a partial result for the same rows. All hand theirs to the first,
  /// through shared memory, and that one merges them.
  FOURSTROKE_DEVICE void join_key_warps() const {
    static_assert(G::kFragments == 1 && (G::O::kBlocks + 1) * kMmaThreads * 16 <= G::kSlots * G::kSlotBytes);
    constexpr int kStride = kMmaThreads * 16;
    Softmax& state = softmax[0];
    const uint32_t own = G::slot(0) + G::thread() * 16;
    if (G::key_warp() != 0) {
      ptx::st_shared(own, Four{{state.row_max[0], state.row_max[1], state.row_sum[0], state.row_sum[1]}});
      FOURSTROKE_UNROLL
      for (int n = 0; n < G::O::kBlocks; ++n) {
        const float(&block)[4] = o[0].blocks[n];
        ptx::st_shared(own + (n + 1) * kStride, Four{{block[0], block[1], block[2], block[3]}});
      }
    }
    ptx::syncthreads();
    if (G::key_warp() != 0) return;
    FOURSTROKE_KEEP_LOOP
    for (int warp = 1; warp < G::kKeyWarps; ++warp) {
      const uint32_t other = own + warp * (kStride / G::kKeyWarps);
      const Four theirs = ptx::ld_shared<Four>(other);
      float kept[2], added[2];
      FOURSTROKE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float max = fmaxf(state.row_max[half], theirs.at[half]);
        kept[half] = weight_of(state.row_max[half], reference_of(max), params.deferred_scale);
        added[half] = weight_of(theirs.at[half], reference_of(max), params.deferred_scale);
        state.row_max[half] = max;
        state.row_sum[half] = state.row_sum[half] * kept[half] + theirs.at[2 + half] * added[half];
      }
      FOURSTROKE_UNROLL
      for (int n = 0; n < G::O::kBlocks; ++n) {
        const Four block = ptx::ld_shared<Four>(other + (n + 1) * kStride);
        FOURSTROKE_UNROLL
        for (int i = 0; i < 4; ++i) o[0].blocks[n][i] = o[0].blocks[n][i] * kept[i / 2] + block.at[i] * added[i / 2];
      }
    }
  }

  FOURSTROKE_DEVICE void write_partial() const {
    FOURSTROKE_UNROLL
    for (int r = 0; r < G::kFragments * 2; ++r) {
      const int m = r / 2, half = r % 2;
      if (G::own_row(m, half) >= task.rows) continue;
      float* row = partial_row(params, ptx::block_index(), G::own_row(m, half));
      if (is_first_of_row()) {
        ptx::st_global(row + partial_columns(params), RowState{{softmax[m].row_max[half], softmax[m].row_sum[half]}});
      }
      FOURSTROKE_UNROLL
      for (int n = 0; n < G::O::kBlocks; ++n) {
        const int column = G::warp_column() + n * 8 + G::own_column();
        const Several<float, 2> pair{{o[m].at(half, 2 * n), o[m].at(half, 2 * n + 1)}};
        if (column < partial_columns(params)) ptx::st_global(row + column, pair);
      }
    }
  }

  /// A thread's results are scattered pairs, which would make poor stores to global memory. So they go to Q's place in
  /// shared memory, from which write_rows() stores whole vectors.
  FOURSTROKE_DEVICE void stage_rows() const {
    FOURSTROKE_UNROLL
    for (int r = 0; r < G::kFragments * 2; ++r) {
      const int m = r / 2, half = r % 2;
      const int row = G::own_row(m, half);
      if (row >= task.rows) continue;
      const float row_sum = softmax[m].row_sum[half];
      const float factor = finish_row(params, task, row, softmax[m].row_max[half], row_sum, is_first_of_row());
      const uint32_t first = G::queries() + G::vector_offset(row, 0) + (G::warp_column() + G::own_column()) * 2;
      FOURSTROKE_UNROLL
      for (int n = 0; n < G::O::kBlocks; ++n) {
        const uint32_t pair = ptx::cvt_x2<G::kType>(o[m].at(half, 2 * n) * factor, o[m].at(half, 2 * n + 1) * factor);
        ptx::st_shared<uint32_t>((first ^ n % 8 * 16) + n / 8 * 128, row_sum == 0 ? 0 : pair);
      }
    }
  }

  FOURSTROKE_DEVICE void write_rows() const {
    const Rows& out = params.out;
    FOURSTROKE_KEEP_LOOP
    for (int row = G::moved_row(); row < task.rows; row += G::kRowStep) {
      std::byte* to = row_of(params.out, params, task, row);
      uint32_t from = G::queries() + G::vector_offset(row, G::thread() % 8);
      FOURSTROKE_KEEP_LOOP
      for (int column = G::moved_column(); column < out.width; column += 64, from += 128) {
        if (out.vectorized) {
          ptx::st_global(to + column * 2, ptx::ld_shared<Several<uint32_t, 4>>(from));
          continue;
        }
        FOURSTROKE_KEEP_LOOP
        for (int n = 0; n < smaller(8, out.width - column); ++n) {
          ptx::st_global(to + (column + n) * out.strides[3], ptx::ld_shared<std::uint16_t>(from + n * 2));
        }
      }
    }
  }
};

}  // namespace fourstroke::cuda
