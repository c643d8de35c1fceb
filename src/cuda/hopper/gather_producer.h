// The producer for pages, and for strides that a tensor map cannot describe. It gathers each row from an address of its
// own with cp.async, so pages may have any size. It fills the same tiles as the TMA does, and with the same zeros.
//
// A warp must wait for its own copies before it can hand a tile on. So each of the four warps serves one buffer:
//
//     warp 0: K's even tiles     warp 2: V's even tiles, and Q for consumers 0 and 2
//     warp 1: K's odd tiles      warp 3: V's odd tiles, and Q for consumer 1
//
// A buffer takes one tile at a time anyway, so that wait holds nothing up.
#pragma once

#include "cuda/hopper/pipeline.h"

namespace fourstroke::cuda::hopper {

template <class Pipeline>
class GatherProducer {
 public:
  static constexpr int kTaskReaders = 2 * kStages;
  static_assert(32 * kTaskReaders == kWarpgroup);

  static FOURSTROKE_DEVICE void run(const Params& params, int warp) {
    GatherProducer self(params, warp % kStages);
    warp < kStages ? self.draw_tasks_and_load_keys() : self.load_queries_and_values();
  }

 private:
  FOURSTROKE_DEVICE GatherProducer(const Params& params, int stage) : params_(params), stage_(stage) {}

  /// The warp that is due to load a task's first keys draws that task.
  FOURSTROKE_DEVICE void draw_tasks_and_load_keys() {
    for (;; close_task()) {
      if (tile_turn_ % kStages == stage_ && ptx::elect_sync()) Pipeline::draw_task(params_, task_turn_);
      ptx::syncwarp();
      if (!open_task()) return;
      load_tiles<typename Pipeline::K>(Pipeline::keys(), params_.kv[0]);
    }
  }

  FOURSTROKE_DEVICE void load_queries_and_values() {
    for (; open_task(); close_task()) {
      FOURSTROKE_KEEP_LOOP
      for (int consumer = stage_; consumer < Pipeline::kConsumers; consumer += kStages) {
        const int first = consumer * kConsumerRows;
        load<typename Pipeline::Q>(Pipeline::queries(consumer), task_turn_, params_.q, 0, task().rows - first,
                                   [&](int row) { return row_of(params_.q, params_, task(), first + row); });
      }
      load_tiles<typename Pipeline::V>(Pipeline::values(), params_.kv[1]);
    }
  }

  /// Returns false if there are no more.
  [[nodiscard]] FOURSTROKE_DEVICE bool open_task() const {
    Pipeline::tasks().wait_until_full(task_turn_);
    return warp_uniform(task().rows) != 0;
  }

  /// It is read anew for each use, since a thread here may have as few as 32 registers.
  [[nodiscard]] FOURSTROKE_DEVICE Task task() const { return Pipeline::task(task_turn_); }

  FOURSTROKE_DEVICE void close_task() { Pipeline::release_task(task_turn_++); }

  /// Tiles go from a task's last key down to its first. A task without keys still takes one tile, all zeros.
  template <class Tile, class Ring>
  FOURSTROKE_DEVICE void load_tiles(Ring ring, const Rows& rows) {
    int first = warp_uniform(task().keys.end - task().keys.begin);
    do {
      first -= Tile::kRows;
      if (tile_turn_ % kStages == stage_) {
        load<Tile>(ring, tile_turn_, rows, -first, Tile::kRows, [&](int row) {
          const Task own = task();
          const Place place = place_of_key(params_, own, own.keys.begin + first + row);
          return at(rows, place.page, place.token, own.kv_head);
        });
      }
      ++tile_turn_;
    } while (first > 0);
  }

  /// Copies the tile's rows from `begin` up to `end`, and fills the rest with zeros. Each lane looks up one address in
  /// every 32 rows while the buffer is still in use. Shuffles then pass it to the lanes that copy that row.
  template <class Tile, class Ring, class AddressOf>
  static FOURSTROKE_DEVICE void load(Ring ring, uint32_t turn, const Rows& rows, int begin, int end,
                                     const AddressOf& address_of) {
    constexpr int kLanesInRow = Tile::kRowBytes / 16, kRowsInStep = 32 / kLanesInRow;
    const uint32_t lane = ptx::laneid();
    const int own_row = lane / kLanesInRow, vector = lane % kLanesInRow;
    const std::byte* addresses[(Tile::kRows + 31) / 32];
    FOURSTROKE_UNROLL
    for (int first = 0; first < Tile::kRows; first += 32) {
      const int row = first + vector * kRowsInStep + own_row;
      addresses[first / 32] = row >= begin && row < end ? address_of(row) : rows.data;
    }
    ring.wait_until_empty(turn);
    const uint32_t own_vector = ring.buffer(turn) + Tile::vector_offset(own_row, vector);
    FOURSTROKE_UNROLL
    for (int row = 0; row < Tile::kRows; row += kRowsInStep) {
      const std::byte* from = ptx::shfl_idx<kLanesInRow>(addresses[row / 32], row % 32 / kRowsInStep) + 16 * vector;
      const uint32_t to = (own_vector ^ Tile::vector_offset(row, 0) % Tile::kRowBytes) + row * Tile::kRowBytes;
      const bool real = row >= begin - own_row && (end >= Tile::kRows || row < end - own_row);
      FOURSTROKE_UNROLL
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        ptx::cp_async<16>(to + slab * Tile::kSlabBytes, from + slab * Tile::kRowBytes,
                          real && slab * Tile::kSlabColumns < rows.width - 8 * vector);
      }
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    ptx::fence_proxy_async();
    ptx::syncwarp();
    if (ptx::elect_sync()) ptx::mbarrier_arrive(ring.full(turn));
  }

  const Params& params_;
  const uint32_t stage_;  ///< The buffer that it serves, in the ring of K or of V.
  uint32_t task_turn_ = 0;
  uint32_t tile_turn_ = 0;  ///< Counts the other warp's tiles too.
};

}  // namespace fourstroke::cuda::hopper
