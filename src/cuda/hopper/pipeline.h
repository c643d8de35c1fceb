// What the producer and the consumers share: the layout of shared memory, and the rings that hand it back and forth.
#pragma once

#include <cstring>

#include "cuda/hopper/operands.h"
#include "cuda/kernels/tasks.h"
#include "cuda/ptx/counter.h"
#include "cuda/ptx/mbarrier.h"
#include "cuda/ptx/roles.h"
#include "cuda/ptx/tma.h"
#include "plan/cuda/hopper_tiles.h"

namespace fourstroke::cuda::hopper {

struct Arguments {
  ptx::TensorMap q, k, v;
  Params params;
  bool gathers;  ///< There are no tensor maps, and GatherProducer does the loading.
};

/// Returns a value that all lanes hold alike. The shuffle proves that to the compiler, which can then keep it in a
/// uniform register and branch on it without checking for divergence.
FOURSTROKE_DEVICE int warp_uniform(int value) { return ptx::shfl_idx<32>(value, 0); }

/// Buffers that one thread or warp fills and several warps read, each with one mbarrier for "full" and one for "empty".
/// Both sides count their own turns from 0. A turn gives the slot, and the number of laps gives the parity to wait for.
template <int kSlots, int kBytes>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kSlots;
  uint32_t buffers, barriers;

  [[nodiscard]] FOURSTROKE_DEVICE uint32_t buffer(uint32_t turn) const { return buffers + turn % kSlots * kBytes; }
  [[nodiscard]] FOURSTROKE_DEVICE uint32_t full(uint32_t turn) const { return barriers + turn % kSlots * 16; }
  [[nodiscard]] FOURSTROKE_DEVICE uint32_t empty(uint32_t turn) const { return full(turn) + 8; }

  FOURSTROKE_DEVICE void init(int reading_warps) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(full(slot), 1);
      ptx::mbarrier_init(empty(slot), reading_warps);
    }
  }
  FOURSTROKE_DEVICE void wait_until_empty(uint32_t turn) const {
    ptx::mbarrier_wait_parity(empty(turn), ~(turn / kSlots) & 1);
  }
  FOURSTROKE_DEVICE void wait_until_full(uint32_t turn) const {
    ptx::mbarrier_wait_parity(full(turn), turn / kSlots & 1);
  }
  /// For a whole warp.
  FOURSTROKE_DEVICE void release(uint32_t turn) const {
    if (ptx::elect_sync()) ptx::mbarrier_arrive(empty(turn));
  }
};

/// For one row of kTiles.
template <int kShape>
struct Pipeline {
  static constexpr int kWidth = kTiles[kShape].width, kVWidth = kTiles[kShape].v_width;
  static constexpr int kConsumers = kTiles[kShape].consumers, kKeys = kTiles[kShape].keys;
  using Q = Matrix<kConsumerRows, kWidth>;
  using K = Matrix<kKeys, kWidth>;
  using V = Matrix<kKeys, kVWidth>;
  using QueryRing = Ring<1, Q::kBytes>;
  using KeyRing = Ring<kStages, K::kBytes>;
  using ValueRing = Ring<kStages, V::kBytes>;
  using TaskRing = Ring<4, sizeof(Task)>;

  static constexpr int kKeysAt = kConsumers * Q::kBytes, kValuesAt = kKeysAt + kStages * K::kBytes;
  static constexpr int kTasksAt = kValuesAt + kStages * V::kBytes, kBarriersAt = kTasksAt + 4 * sizeof(Task);
  static constexpr int kQueryBarriersAt =
      kBarriersAt + TaskRing::kBarrierBytes + KeyRing::kBarrierBytes + ValueRing::kBarrierBytes;
  static_assert(kQueryBarriersAt + kConsumers * QueryRing::kBarrierBytes <= kTiles[kShape].shared_bytes());

  static FOURSTROKE_DEVICE TaskRing tasks() {
    return {ptx::shared_base() + kTasksAt, ptx::shared_base() + kBarriersAt};
  }
  static FOURSTROKE_DEVICE KeyRing keys() {
    return {ptx::shared_base() + kKeysAt, tasks().barriers + TaskRing::kBarrierBytes};
  }
  static FOURSTROKE_DEVICE ValueRing values() {
    return {ptx::shared_base() + kValuesAt, keys().barriers + KeyRing::kBarrierBytes};
  }
  static FOURSTROKE_DEVICE QueryRing queries(int consumer) {
    return {ptx::shared_base() + consumer * Q::kBytes,
            ptx::shared_base() + kQueryBarriersAt + consumer * QueryRing::kBarrierBytes};
  }

  /// Besides the consumers, so many of the producer's warps read the tasks.
  static FOURSTROKE_DEVICE void init(int task_readers) {
    tasks().init(4 * kConsumers + task_readers);
    keys().init(4 * kConsumers);
    values().init(4 * kConsumers);
    for (int consumer = 0; consumer < kConsumers; ++consumer) queries(consumer).init(4);
    ptx::fence_proxy_async();
  }

  /// For one thread: finds the block's next task, and puts it into the ring. The block's index is the first that it
  /// tries, and the others come from a counter that all blocks share. A task without rows says that there are no more.
  static FOURSTROKE_DEVICE Task draw_task(const Params& params, uint32_t turn) {
    Task task;
    for (bool first = turn == 0; task.rows == 0; first = false) {
      const int index = first ? ptx::block_index() : ptx::block_count() + ptx::atom_add(params.workspace, 1);
      if (index >= params.schedule.tasks) break;
      task = find_task</*kMaySplit=*/false>(params, index);
    }
    uint32_t words[sizeof(Task) / 4];
    std::memcpy(words, &task, sizeof task);
    tasks().wait_until_empty(turn);
    FOURSTROKE_UNROLL
    for (uint32_t n = 0; n < sizeof task / 4; ++n) ptx::st_shared(tasks().buffer(turn) + 4 * n, words[n]);
    ptx::mbarrier_arrive(tasks().full(turn));
    return task;
  }

  /// Consumers read a task again wherever they need it, which keeps it out of their registers.
  static FOURSTROKE_DEVICE Task task(uint32_t turn) {
    uint32_t words[sizeof(Task) / 4];
    FOURSTROKE_UNROLL
    for (uint32_t n = 0; n < sizeof(Task) / 4; ++n) words[n] = ptx::ld_shared<uint32_t>(tasks().buffer(turn) + 4 * n);
    Task result;
    std::memcpy(&result, words, sizeof result);
    return result;
  }

  /// One lane releases the task's slot for the whole warp, so the others must have finished reading it.
  static FOURSTROKE_DEVICE void release_task(uint32_t turn) {
    ptx::syncwarp();
    tasks().release(turn);
  }
};

}  // namespace fourstroke::cuda::hopper
