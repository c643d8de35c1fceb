// A consumer: one warpgroup, which takes 64 rows of each task through the four strokes.
//
// It sees the tiles of all its tasks as one stream. Each step starts C1 of one tile and C2 of the tile before, even if
// that was another task's, and does V1 while C2 runs. hopper.cu draws the schedule.
#pragma once

#include "cuda/hopper/pipeline.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/softcap.h"
#include "cuda/ptx/wgmma.h"

namespace fourstroke::cuda::hopper {

template <DType kType, class Pipeline>
class Consumer {
 public:
  FOURSTROKE_DEVICE Consumer(const Params& params, int index) : params_(params), index_(index) {}

  FOURSTROKE_DEVICE void run() {
    if (!open_task()) return;
    if (index_ == kConsumers - 1) pass_tensor_cores_on();  // So that consumer 0 can begin.
    first_step();
    for (;;) {
      while (key_ > 0) step<false>();
      ++task_turn_;
      if (!open_task()) break;
      step<true>();
    }
    last_step();
  }

 private:
  using Q = typename Pipeline::Q;
  using K = typename Pipeline::K;
  using V = typename Pipeline::V;
  static constexpr int kKeys = Pipeline::kKeys, kConsumers = Pipeline::kConsumers;

  /// With kNewTask, the tile before was the last of its task, whose rows are finished and written here.
  template <bool kNewTask>
  FOURSTROKE_DEVICE void step() {
    float factors[2];
    start_c1<kNewTask>();
    start_c2();
    pass_tensor_cores_on();
    if constexpr (kNewTask) finish_rows(factors);
    end_c1<1>();
    float corrections[2];
    v1(corrections);
    end_basic_block();
    end_c2();
    p_.round_from(s_);
    if constexpr (kNewTask) {
      write_rows(factors);
    } else {
      o_.scale_rows(corrections);  // V2
    }
    ++tile_turn_;
  }

  FOURSTROKE_DEVICE void first_step() {
    start_c1<true>();
    pass_tensor_cores_on();
    end_c1<0>();
    float corrections[2];
    v1(corrections);
    p_.round_from(s_);
    ++tile_turn_;
  }

  FOURSTROKE_DEVICE void last_step() {
    // The last consumer has passed the tensor cores on once more than the first has taken them. A block must not end
    // with an arrival that nobody has waited for.
    if (index_ == 0) wait_for_tensor_cores();
    float factors[2];
    start_c2();
    finish_rows(factors);
    end_c2();
    write_rows(factors);
  }

  /// Ping-pong: consumers issue their products in turn. Each waits at its own named barrier for the one before it.
  FOURSTROKE_DEVICE void wait_for_tensor_cores() const { ptx::bar_sync(1 + index_, 2 * kWarpgroup); }
  FOURSTROKE_DEVICE void pass_tensor_cores_on() const {
    ptx::bar_arrive(index_ == kConsumers - 1 ? 1 : 2 + index_, 2 * kWarpgroup);
  }

  /// Returns false if there are no more.
  FOURSTROKE_DEVICE bool open_task() {
    Pipeline::tasks().wait_until_full(task_turn_);
    const Task task = Pipeline::task(task_turn_);
    key_ = warp_uniform(task.keys.end - task.keys.begin);
    first_unmasked_ = task.seen_by_all.begin - task.keys.begin;
    // If no key is seen by all rows, some row's keys may end well before seen_by_all.end. Every tile is masked then.
    const bool any_unmasked = task.seen_by_all.end > task.seen_by_all.begin;
    last_unmasked_ = (any_unmasked ? task.seen_by_all.end - task.keys.begin : 0) - kKeys;
    return warp_uniform(task.rows) != 0;
  }

  template <bool kNewTask>
  FOURSTROKE_DEVICE void start_c1() {
    key_ -= kKeys;
    // Q's address never changes. Without the shuffle, the compiler would keep all its descriptors in registers.
    const uint32_t queries = warp_uniform(Pipeline::queries(index_).buffer(0));
    if constexpr (kNewTask) Pipeline::queries(index_).wait_until_full(task_turn_);
    Pipeline::keys().wait_until_full(tile_turn_);
    const uint32_t keys = Pipeline::keys().buffer(tile_turn_);
    wait_for_tensor_cores();
    ptx::wgmma_fence(s_.blocks);
    ptx::wgmma_ss<kType, false>(s_.blocks, Q::columns_from(queries, 0), K::columns_from(keys, 0));
    FOURSTROKE_UNROLL
    for (int n = 1; n < K::kColumns / 16; ++n) {
      ptx::wgmma_ss<kType, true>(s_.blocks, Q::columns_from(queries, n), K::columns_from(keys, n));
    }
    ptx::wgmma_commit_group();
  }

  template <int kPending>
  FOURSTROKE_DEVICE void end_c1() {
    ptx::wgmma_wait_group<kPending>(s_.blocks);
    Pipeline::keys().release(tile_turn_);
    if (key_ <= 0) Pipeline::queries(index_).release(task_turn_);
  }

  FOURSTROKE_DEVICE void v1(float (&corrections)[2]) {
    if (!params_.plain_scores) {
      s_.scale_rows({params_.scale, params_.scale});
      if (params_.softcap != 0) cap_scores(s_, params_.softcap);
    }
    if (key_ < first_unmasked_) hide<false>();
    if (key_ > last_unmasked_) hide<true>();
    softmax_.update(s_, params_.deferred_scale, corrections);
  }

  /// Keeps V1 in front of the wait for C2, so that the two overlap. ptxas orders instructions freely within a basic
  /// block, and would put the wait first. Waiting on an mbarrier is a loop, which ends the block. This mbarrier has
  /// completed before start_c2(), so the loop runs only once.
  FOURSTROKE_DEVICE void end_basic_block() {
    ptx::pin_registers(s_.blocks);
    Pipeline::values().wait_until_full(tile_turn_ - 1);
  }

  FOURSTROKE_DEVICE void start_c2() {
    Pipeline::values().wait_until_full(tile_turn_ - 1);
    const uint32_t values = Pipeline::values().buffer(tile_turn_ - 1);
    ptx::wgmma_fence(o_.blocks, p_.steps);
    FOURSTROKE_UNROLL
    for (int n = 0; n < kKeys / 16; ++n) ptx::wgmma_rs<kType>(o_.blocks, p_.steps[n], V::rows_from(values, n));
    ptx::wgmma_commit_group();
  }

  FOURSTROKE_DEVICE void end_c2() {
    ptx::wgmma_wait_group<0>(o_.blocks, p_.steps);
    Pipeline::values().release(tile_turn_ - 1);
  }

  /// One of the thread's two rows, within the task.
  [[nodiscard]] FOURSTROKE_DEVICE int own_row(int half) const {
    const uint32_t thread = ptx::thread_index() - kWarpgroup;
    return thread / 32 * 16 + thread % 32 / 4 + 8 * half;
  }
  static FOURSTROKE_DEVICE int place_in_quad() { return static_cast<uint32_t>(ptx::thread_index()) % 4; }

  /// Hides the keys after each row's last, or before its first. An edge tile seldom needs both.
  template <bool kAfter>
  FOURSTROKE_DEVICE void hide() {
    const Task task = Pipeline::task(task_turn_);
    FOURSTROKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t position = query_of(params_, task, own_row(half)) + task.q_offset;
      const Keys seen = keys_between(params_, position, position, task.keys);
      const int edge = (kAfter ? seen.end : seen.begin) - task.keys.begin - key_ - 2 * place_in_quad();
      s_.change_row(half, [&](float score, int offset) { return (offset >= edge) == kAfter ? kHidden : score; });
    }
  }

  /// Writes the lse of the task before, gives what its rows of O are multiplied by, and starts the softmax anew. The
  /// even lanes of a quad work out its first row and the odd lanes its second, and then they exchange.
  FOURSTROKE_DEVICE void finish_rows(float (&factors)[2]) {
    const Task task = Pipeline::task(task_turn_ - 1);
    const float row_sums[] = {quad_sum(softmax_.row_sum[0]), quad_sum(softmax_.row_sum[1])};
    const bool second = place_in_quad() % 2 == 1;
    const int row = own_row(second);
    const float row_sum = second ? row_sums[1] : row_sums[0];
    const float row_max = second ? softmax_.row_max[1] : softmax_.row_max[0];
    const float factor = finish_row(params_, task, row, row_max, row_sum, row < task.rows && place_in_quad() < 2);
    const float own = row_sum == 0 ? 0 : factor;
    const float other = ptx::shfl_bfly(own, 1);
    factors[0] = second ? other : own;
    factors[1] = second ? own : other;
    softmax_ = {};
  }

  /// Each lane of a quad holds a quarter of each of 4 vectors. Two exchanges leave it with the whole of one, which it
  /// can store with one instruction.
  static FOURSTROKE_DEVICE void transpose_in_quad(uint32_t (&pairs)[4]) {
    FOURSTROKE_UNROLL
    for (int bit = 1; bit <= 2; ++bit) {
      const bool upper = (place_in_quad() & bit) != 0;
      FOURSTROKE_UNROLL
      for (int n = 0; n < 2; ++n) {
        uint32_t& low = pairs[n * (3 - bit)];
        uint32_t& high = pairs[n * (3 - bit) + bit];
        const uint32_t received = ptx::shfl_bfly(upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }

  /// The last V2 of the task before. Shared memory has no room for the result, so it leaves from the registers.
  FOURSTROKE_DEVICE void write_rows(const float (&factors)[2]) {
    const Task task = Pipeline::task(task_turn_ - 1);
    FOURSTROKE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int width = own_row(half) < task.rows ? params_.out.width : 0;
      std::byte* row = row_of(params_.out, params_, task, smaller(own_row(half), task.rows - 1));
      FOURSTROKE_UNROLL
      for (int column = 0; column < V::kColumns; column += 32) {
        Several<uint32_t, 4> vector;
        FOURSTROKE_UNROLL
        for (int n = 0; n < 4; ++n) {
          float* pair = &o_.at(half, 2 * (column / 8 + n));
          vector.at[n] = factors[half] == 0 ? 0 : ptx::cvt_x2<kType>(pair[0] * factors[half], pair[1] * factors[half]);
          pair[0] = pair[1] = 0;
        }
        transpose_in_quad(vector.at);
        const int own = column + 8 * place_in_quad();
        if (own < width) ptx::st_global(row + 2 * own, vector);
      }
    }
    Pipeline::release_task(task_turn_ - 1);
  }

  const Params& params_;
  const int index_;
  uint32_t task_turn_ = 0, tile_turn_ = 0;  ///< How many it has taken from the rings.
  /// Where the current tile begins, from the task's first key. Tiles from first_unmasked_ to last_unmasked_ hide
  /// nothing.
  int key_ = 0, first_unmasked_ = 0, last_unmasked_ = 0;
  Softmax softmax_;
  Fragment<kKeys> s_;
  OperandFragment<kType, kKeys> p_;
  Fragment<V::kColumns> o_ = {};
};

}  // namespace fourstroke::cuda::hopper
