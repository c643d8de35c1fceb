// The planner's decisions. C++17: an exported project has this file.
#pragma once

#include "plan/ascend/workload.h"

namespace fourstroke::ascend {

/// The values of the decisions that go by words.
inline constexpr uint32_t kOnChip = 1, kInUb = 1, kInGm = 2;
inline constexpr uint32_t kZigzag = 1, kRoundRobin = 2, kDynamic = 3;
inline constexpr uint32_t kBasicCalls = 1, kSoftmaxApi = 2;

constexpr uint64_t blocks_of(uint64_t length, uint64_t block) { return (length + block - 1) / block; }

/// Among the decisions that a caller has pinned, 0 leaves one to the planner.
struct Design {
  uint32_t block_q = 0, block_kv = 0, heads_per_task = 0;
  uint32_t k_base = 0, n_base = 0, slice_rows = 0;
  uint32_t o_acc = 0, handoff = 0, softmax = 0, vector_cores = 0;
  uint32_t stages = 0, preload = 0;
  uint32_t query_slots = 0, kv_slots = 0, l0_slots = 0, l0c_slots = 0;
  uint32_t score_slots = 0, p_slots = 0, pv_slots = 0, state_slots = 0, rescale_slots = 0, outbox_slots = 0;
  uint32_t kv_splits = 0, cores_used = 0, balance = 0;
  uint32_t row_step = kFractal;  ///< No decision: a vector core needs whole fractals of MX scales.

  [[nodiscard]] uint32_t m_eff() const { return block_q * heads_per_task; }
  [[nodiscard]] uint32_t padded_rows() const { return pad(m_eff(), row_step); }
  /// Those of one vector core.
  [[nodiscard]] uint32_t core_rows() const { return padded_rows() / vector_cores; }

  [[nodiscard]] Schedule schedule() const {
    Schedule result;
    result.tiles_in_flight = stages == 1 ? 1 : stages == 2 ? preload + 1 : preload;
    if (stages == 1) return result;
    result.v2_before_v1 = stages == 3;
    result.v1_lag = stages - 2;
    result.c2_lag = preload;
    result.v2_lag = preload + result.v1_lag;
    return result;
  }

  /// The tasks before split-KV. A packed batch has room for any lengths, and so some that are empty.
  [[nodiscard]] uint64_t row_blocks(const Workload& workload) const {
    const uint64_t blocks = workload.packed ? first_block(workload.batch + 2, workload.q_tokens, block_q)
                                            : workload.batch * blocks_of(workload.q_tokens, block_q);
    return workload.q_tokens == 0 ? 0 : blocks * workload.kv_heads * blocks_of(workload.group, heads_per_task);
  }
};

}  // namespace fourstroke::ascend
