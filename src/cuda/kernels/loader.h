// Brings Q, K and V into shared memory. Pages, strides and 8-bit codes end here: the products see only full tiles of
// 16-bit values, with zeros beyond the task's rows, keys and width.
#pragma once

#include "cuda/kernels/codes.h"
#include "cuda/kernels/geometry.h"

namespace fourstroke::cuda {

template <class G>
struct Loader {
  const Params& params;
  const Task& task;
  int tiles;

  /// Starts the copies of Q, and of as many tiles as leave one slot free.
  FOURSTROKE_DEVICE void start() const {
    FOURSTROKE_KEEP_LOOP
    for (int row = G::moved_row(); row < G::kRows; row += G::kRowStep) {
      const std::byte* from = row_of(params.q, params, task, smaller(row, task.rows - 1));
      copy_row(params.q, from, row < task.rows, G::queries() + G::vector_offset(row, G::thread() % 8));
    }
    FOURSTROKE_KEEP_LOOP
    for (int step = 0; step < G::kSlots - 1; ++step) request(step / G::kSlotsPerTile, step % G::kSlotsPerTile);
  }

  /// Waits for a tile of K (side 0) or V (side 1), and returns its address. The one barrier also shows that all warps
  /// are done with the slot before, so that can be filled again.
  template <int kSide>
  [[nodiscard]] FOURSTROKE_DEVICE uint32_t next(int tile) const {
    const uint32_t slot = G::slot(tile * G::kSlotsPerTile + kSide);
    ptx::cp_async_wait_group<G::kSlots - 2>();
    if (is_coded(params.kv[kSide])) widen_own_vectors(slot, params.kv[kSide].dtype);
    ptx::syncthreads();
    constexpr int kAhead = kSide + G::kSlots - 1;
    request(tile + kAhead / G::kSlotsPerTile, kAhead % G::kSlotsPerTile);
    return slot;
  }

 private:
  static FOURSTROKE_DEVICE bool is_coded(const Rows& rows) { return rows.dtype != G::kType; }

  /// Eight codes are copied into one half of the 16 bytes that they will fill once widened. Neighbouring rows take
  /// different halves, which avoids bank conflicts.
  static FOURSTROKE_DEVICE uint32_t codes_offset() { return G::moved_row() % 2 * 8; }

  /// cp.async.wait_group takes a constant number of groups to leave pending. So past the last tile, this still commits
  /// a group, an empty one.
  FOURSTROKE_DEVICE void request(int tile, int side) const {
    if (tile < tiles) {
      const Rows& rows = params.kv[side];
      const int first = task.keys.begin + tile * G::kKeys;
      const uint32_t to = G::slot(tile * G::kSlotsPerTile + side) + G::moved_offset();
      if (params.plain_tiles && task.keys.end - first >= G::kKeys) {
        copy_plain_tile(rows, first, to);
      } else {
        copy_tile(tile, side, first, to);
      }
    }
    ptx::cp_async_commit_group();
  }

  FOURSTROKE_DEVICE void copy_plain_tile(const Rows& rows, int first, uint32_t to) const {
    const std::byte* from = at(rows, task.sequence, task.kv_begin + first + G::moved_row(), task.kv_head);
    FOURSTROKE_UNROLL
    for (int row = 0; row < G::kKeys; row += G::kRowStep) {
      copy_vectors<16>(from + row * rows.strides[1], rows.width, to + row * G::kRowBytes);
    }
  }

  /// Eight threads copy kTurns rows together. Each looks up the address of just one, and they exchange addresses by
  /// shuffles, so a tile costs a thread one read of the page table. That row's scale of K or of V is its job too.
  FOURSTROKE_DEVICE void copy_tile(int tile, int side, int first, uint32_t to) const {
    constexpr int kTurns = G::kKeys / G::kRowStep;
    static_assert(2 * kTurns <= 8);
    const int count = task.keys.end - first;
    const int row = G::moved_row() + G::thread() % kTurns * G::kRowStep;
    const auto [page, token] = place_of_key(params, task, first + smaller(row, count - 1));
    const Rows& rows = params.kv[side];
    const std::byte* own = at(rows, page, token, task.kv_head);
    FOURSTROKE_KEEP_LOOP
    for (int turn = 0; turn < kTurns; ++turn) {
      const bool valid = G::moved_row() + turn * G::kRowStep < count;
      copy_row(rows, ptx::shfl_idx<8>(own, turn), valid, to + turn * G::kRowStep * G::kRowBytes);
    }
    if (const int whose = G::thread() % 8 / kTurns; side == 0 && whose < 2) {
      copy_scale(params.kv[whose].scales, page, token, row < count, G::scales(tile, whose) + row * 4);
    }
  }

  FOURSTROKE_DEVICE void copy_scale(const Array& scales, int page, int token, bool valid, uint32_t to) const {
    if (scales.data == nullptr) return;
    const std::byte* from = at(scales, page, token, task.kv_head);
    if (scales.dtype == DType::float32) return ptx::cp_async<4>(to, from, valid);
    ptx::st_shared<float>(to, valid ? widen_16_bits(ptx::ld_global<std::uint16_t>(from), scales.dtype) : 0);
  }

  static FOURSTROKE_DEVICE void copy_row(const Rows& rows, const std::byte* from, bool valid, uint32_t to) {
    const int width = valid ? rows.width : 0;
    if (!rows.vectorized) return copy_elements(rows, from, width, to);
    if (is_coded(rows)) return copy_vectors<8>(from, width, to + codes_offset());
    copy_vectors<16>(from, width, to);
  }

  template <int kVectorBytes>
  static FOURSTROKE_DEVICE void copy_vectors(const std::byte* from, int width, uint32_t to) {
    from += G::moved_column() * (kVectorBytes / 8);
    FOURSTROKE_UNROLL
    for (int line = 0; line < G::kLines; ++line) {
      ptx::cp_async<kVectorBytes>(to + line * 128, from + line * 8 * kVectorBytes,
                                  line * 64 < width - G::moved_column());
    }
  }

  static FOURSTROKE_DEVICE void copy_elements(const Rows& rows, const std::byte* from, int width, uint32_t to) {
    FOURSTROKE_KEEP_LOOP
    for (uint32_t n = 0; n < G::kLines * 8; ++n) {
      const int column = n / 8 * 64 + G::moved_column() + n % 8;
      const std::byte* element = from + column * rows.strides[3];
      const uint32_t vector = to + n / 8 * 128;
      if (is_coded(rows)) {
        ptx::st_shared<std::uint8_t>(vector + codes_offset() + n % 8,
                                     column < width ? ptx::ld_global<std::uint8_t>(element) : 0);
      } else {
        ptx::st_shared<std::uint16_t>(vector + n % 8 * 2, column < width ? ptx::ld_global<std::uint16_t>(element) : 0);
      }
    }
  }

  /// In place. A thread widens only what it copied itself, which it may read without a barrier.
  static FOURSTROKE_DEVICE void widen_own_vectors(uint32_t slot, DType format) {
    FOURSTROKE_KEEP_LOOP
    for (int row = 0; row < G::kKeys; row += G::kRowStep) {
      const uint32_t first = slot + G::moved_offset() + row * G::kRowBytes;
      Several<uint32_t, 2> codes[G::kLines];
      FOURSTROKE_UNROLL
      for (int line = 0; line < G::kLines; ++line) {
        codes[line] = ptx::ld_shared<Several<uint32_t, 2>>(first + line * 128 + codes_offset());
      }
      FOURSTROKE_UNROLL
      for (int line = 0; line < G::kLines; ++line) {
        ptx::st_shared(first + line * 128, widen_vector<G::kType>(codes[line], format));
      }
    }
  }
};

}  // namespace fourstroke::cuda
