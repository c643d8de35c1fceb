// The producer for tensors that a tensor map can describe. One thread draws the tasks and loads K, and another follows
// with Q and V. With a single thread, a wait for a free buffer of V would hold up the next tile of K.
//
// Tiles go from a task's last key down to its first, counted from keys.begin. So none reaches past the last key, and
// what the final tile has too many lies below 0, where the TMA gives zeros. Other keys are never read at all.
#pragma once

#include "cuda/hopper/pipeline.h"

namespace fourstroke::cuda::hopper {

template <class Pipeline>
class TmaProducer {
 public:
  static constexpr int kTaskReaders = 1;

  static FOURSTROKE_DEVICE void run(const Arguments& arguments, int warp) {
    if (warp == 0 && ptx::elect_sync()) draw_tasks_and_load_keys(arguments);
    if (warp == 1 && ptx::elect_sync()) load_queries_and_values(arguments);
  }

 private:
  using Q = typename Pipeline::Q;

  template <class Tile, class Ring>
  static FOURSTROKE_DEVICE void load(Ring ring, uint32_t turn, const ptx::TensorMap& map, Corner at) {
    ring.wait_until_empty(turn);
    ptx::mbarrier_arrive_expect_tx(ring.full(turn), Tile::kBytes);
    FOURSTROKE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      at.column = slab * Tile::kSlabColumns;
      ptx::cp_async_bulk_tensor(ring.buffer(turn) + slab * Tile::kSlabBytes, map, at, ring.full(turn));
    }
  }

  /// A task without keys still takes one tile, all zeros.
  template <class Tile, class Ring>
  static FOURSTROKE_DEVICE void load_tiles(Ring ring, uint32_t& turn, const ptx::TensorMap& map, const Task& task,
                                           int batch) {
    Corner at{0, task.kv_head, task.keys.end - task.keys.begin, task.kv_begin + task.keys.begin, batch};
    do {
      at.token -= Tile::kRows;
      load<Tile>(ring, turn++, map, at);
    } while (at.token > 0);
  }

  static FOURSTROKE_DEVICE int batch_of(const Params& params, const Task& task) {
    return params.cu_seqlens_q.data != nullptr ? 0 : task.sequence;
  }

  static FOURSTROKE_DEVICE Corner corner_of_queries(const Params& params, const Task& task, int consumer, int column) {
    return {column, task.head, task.q_begin + query_of(params, task, consumer * kConsumerRows), 0,
            batch_of(params, task)};
  }

  /// The next task is drawn only when this one's last keys are on their way: the later, the better the balance.
  static FOURSTROKE_DEVICE void draw_tasks_and_load_keys(const Arguments& arguments) {
    const Params& params = arguments.params;
    uint32_t tile_turn = 0;
    for (uint32_t task_turn = 0;; ++task_turn) {
      const Task task = Pipeline::draw_task(params, task_turn);
      if (task.rows == 0) return;
      load_tiles<typename Pipeline::K>(Pipeline::keys(), tile_turn, arguments.k, task, batch_of(params, task));
    }
  }

  static FOURSTROKE_DEVICE void load_queries_and_values(const Arguments& arguments) {
    const Params& params = arguments.params;
    uint32_t tile_turn = 0;
    for (uint32_t task_turn = 0;; ++task_turn) {
      Pipeline::tasks().wait_until_full(task_turn);
      const Task task = Pipeline::task(task_turn);
      if (task.rows == 0) return;
      ptx::mbarrier_arrive(Pipeline::tasks().empty(task_turn));
      // Q has one buffer, so its copy can start less than one tile before it is needed. That is time enough to read L2
      // but not DRAM, hence the prefetch.
      for (int consumer = 0; consumer < Pipeline::kConsumers; ++consumer) {
        for (int column = 0; column < Q::kColumns; column += Q::kSlabColumns) {
          ptx::cp_async_bulk_prefetch_tensor(arguments.q, corner_of_queries(params, task, consumer, column));
        }
      }
      for (int consumer = 0; consumer < Pipeline::kConsumers; ++consumer) {
        load<Q>(Pipeline::queries(consumer), task_turn, arguments.q, corner_of_queries(params, task, consumer, 0));
      }
      load_tiles<typename Pipeline::V>(Pipeline::values(), tile_turn, arguments.v, task, batch_of(params, task));
    }
  }
};

}  // namespace fourstroke::cuda::hopper
