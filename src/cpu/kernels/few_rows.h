// The few-row kernel, for decode. It is bound by memory: K and V are read once, in their own format, while the next
// block is prefetched. Where a token's KV heads lie side by side, a task takes several, to keep its reads sequential.
#pragma once

#include "cpu/coverage.h"
#include "cpu/kernels/bias.h"
#include "cpu/kernels/cache_reader.h"
#include "cpu/kernels/results.h"
#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN

class FewRows {
 public:
  explicit FewRows(const Task& task)
      : task_(task),
        keys_(task.operands.k, task.buffer<std::byte>(&ScratchLayout::keys)),
        values_(task.operands.v, task.buffer<std::byte>(&ScratchLayout::values)),
        groups_per_head_(ceil_div(task.item.rows.size(), kGroupRows)),
        groups_(groups_per_head_ * task.item.kv_heads.size()),
        group_rows_(
            static_cast<int64_t>(std::bit_ceil<std::uint64_t>(std::min<int64_t>(task.item.rows.size(), kGroupRows)))) {}

  void run() {
    for (int64_t index = 0; index < groups_; ++index) pack_queries(group(index));
    sweep_keys(false);
    if (met_edge_ && !all_finite(group(0, 0).accumulators, groups_ * accumulator_floats())) sweep_keys(true);
    for (int64_t index = 0; index < groups_; ++index) finish(group(index));
  }

 private:
  /// Rows that share each load of K and V. Lane l of row_max and row_sum belongs to row l % width().
  struct Group {
    int64_t kv_head;
    Range rows;
    float *queries, *accumulators, *row_max, *row_sum;

    [[nodiscard]] int64_t width() const { return rows.size() == 3 ? 4 : rows.size(); }
    /// A group of three repeats its last row.
    [[nodiscard]] int64_t row(int64_t n) const { return std::min(rows.begin + n, rows.end - 1); }
  };

  [[nodiscard]] int64_t accumulator_floats() const { return group_rows_ * values_.chunks() * kChunk; }

  [[nodiscard]] Group group(int64_t head, int64_t within) const {
    const int64_t index = head * groups_per_head_ + within;
    return {task_.item.kv_heads.begin + head,
            intersect(Range{0, kGroupRows}.shifted(task_.item.rows.begin + within * kGroupRows), task_.item.rows),
            task_.buffer(&ScratchLayout::queries) + index * group_rows_ * keys_.chunks() * kChunk,
            task_.buffer(&ScratchLayout::accumulators) + index * accumulator_floats(),
            task_.buffer(&ScratchLayout::row_max) + index * kLanes,
            task_.buffer(&ScratchLayout::row_sum) + index * kLanes};
  }
  [[nodiscard]] Group group(int64_t index) const { return group(index / groups_per_head_, index % groups_per_head_); }

  void sweep_keys(bool careful) {
    std::fill_n(group(0, 0).accumulators, groups_ * accumulator_floats(), 0.0F);
    std::fill_n(group(0, 0).row_max, groups_ * kLanes, -kInfinity);
    std::fill_n(group(0, 0).row_sum, groups_ * kLanes, 0.0F);
    KeyWalk walk(task_);
    PrefetchList(task_, walk.upcoming()).cursor().finish();
    while (walk.advance()) {
      const KeyBlock& block = walk.block();
      const PrefetchList upcoming(task_, walk.upcoming());
      PrefetchCursor ahead = upcoming.cursor();
      keys_.locate(block);
      values_.locate(block);
      for (int64_t head = 0; head < task_.item.kv_heads.size(); ++head) {
        const RowList keys = keys_.rows_of(task_.item.kv_heads.begin + head);
        const RowList values = values_.rows_of(task_.item.kv_heads.begin + head);
        for (int64_t within = 0; within < groups_per_head_; ++within) {
          const Group rows = group(head, within);
          if (rows.width() == 4) attend<4>(rows, block, keys, values, careful, ahead);
          if (rows.width() == 2) attend<2>(rows, block, keys, values, careful, ahead);
          if (rows.width() == 1) attend<1>(rows, block, keys, values, careful, ahead);
        }
      }
      ahead.finish();
    }
  }

  template <int Rows>
  void attend(const Group& group, const KeyBlock& block, RowList keys, RowList values, bool careful,
              PrefetchCursor& ahead) {
    const auto [live, edge] = survey(task_, group.kv_head, group.rows, block);
    if (live.empty()) return;
    float* scores = task_.buffer(&ScratchLayout::scores);
    float* weights = careful ? task_.buffer(&ScratchLayout::weights) : scores;
    const int64_t floats = round_up(block.count, kSums) * Rows;

    // C1: S = Q K^T
    keys_.products().score[Rows / 2](keys, group.queries, scores, ahead);

    // V1: P = exp(S - max)
    if (const double cap = task_.problem.softcap; cap != 0) {
      apply_softcap(scores, int64_t{block.count} * Rows, static_cast<float>(cap));
    }
    std::fill(scores + int64_t{block.count} * Rows, scores + floats, -kInfinity);
    const bool hides = !edge.empty() || live.size() < block.count;
    if (hides) apply_bias(group, block.keys_at({0, block.count}), scores);
    // A repeated key is hidden too: its weight of 0 would turn an infinite value into NaN.
    met_edge_ |= hides || block.count % kSums != 0;
    Vec rescale[1];
    online_softmax<1, Rows>(scores, floats / kLanes, weights, group.row_max, group.row_sum, rescale);

    // C2 and V2: O = O * rescale + P V
    const GroupWeights weighing{weights, careful ? scores : nullptr, rescale[0]};
    values_.products().weigh[Rows / 2](values, weighing, group.accumulators, ahead);
  }

  void apply_bias(const Group& group, std::span<const int32_t> keys, float* scores) const {
    float* bias = task_.buffer(&ScratchLayout::bias);
    const int64_t width = group.width();
    for (int64_t n = 0; n < width; ++n) {
      fill_bias(task_, task_.row(group.kv_head, group.row(n)), keys, bias);
      for (int64_t key = 0; key < std::ssize(keys); ++key) {
        float& score = scores[key * width + n];
        score = bias[key] == -kInfinity ? bias[key] : score + bias[key];
      }
    }
  }

  void pack_queries(const Group& group) const {
    const Heads& q = task_.operands.q;
    const auto scale = static_cast<float>(task_.problem.scale);
    float* plain = task_.buffer(&ScratchLayout::rows);
    std::fill(plain + q.width, plain + keys_.chunks() * kChunk, 0.0F);
    for (int64_t n = 0; n < group.width(); ++n) {
      const Row row = task_.row(group.kv_head, group.row(n));
      widen_row(q, q.row(task_.item.sequence, task_.sequence.q_begin + row.query, row.head), plain);
      for (int64_t index = 0; index < keys_.chunks(); ++index) {
        Chunk chunk{load(plain + index * kChunk) * scale, load(plain + index * kChunk + kLanes) * scale};
        if (keys_.products().even_odd) chunk = to_even_odd(chunk);
        for (int half = 0; half < 2; ++half) {
          store(group.queries + ((2 * index + half) * group.width() + n) * kLanes, chunk.vectors[half]);
        }
      }
    }
  }

  void finish(const Group& group) const {
    float* plain = task_.buffer(&ScratchLayout::rows);
    for (int64_t n = 0; n < group.rows.size(); ++n) {
      for (int64_t index = 0; index < values_.chunks(); ++index) {
        const float* first = group.accumulators + (2 * index * group.width() + n) * kLanes;
        Chunk chunk{load(first), load(first + group.width() * kLanes)};
        if (values_.products().even_odd) chunk = from_even_odd(chunk);
        store(plain + index * kChunk, chunk.vectors[0]);
        store(plain + index * kChunk + kLanes, chunk.vectors[1]);
      }
      SoftmaxState state{group.row_max[n], 0};
      for (int64_t lane = n; lane < kLanes; lane += group.width()) state.sum += group.row_sum[lane];
      finish_row(task_, group.kv_head, group.row(n), plain, state);
    }
  }

  const Task& task_;
  CacheReader keys_, values_;
  int64_t groups_per_head_, groups_;
  int64_t group_rows_;  ///< The width of the widest group.
  bool met_edge_ = false;
};

inline void few_rows(const Task& task) { FewRows(task).run(); }

FOURSTROKE_ISA_END
