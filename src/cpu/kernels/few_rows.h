// The few-row kernel, for decode. It is bound by memory: K and V are read once, in their own format, each while the
// other is being used. Where a token's KV heads lie side by side, a task takes several, to keep its reads sequential.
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
        keys_(task.operands.k, Role::k, task.buffer<std::byte>(&ScratchLayout::keys)),
        values_(task.operands.v, Role::v, task.buffer<std::byte>(&ScratchLayout::values)),
        groups_per_head_(ceil_div(task.item.rows.size(), kGroupRows)) {}

  void run() {
    make_groups();
    for (const Group& group : groups_) pack_queries(group);
    sweep_keys(false);
    if (met_edge_ && !all_finite(groups_[0].accumulators, accumulator_floats_)) sweep_keys(true);
    for (const Group& group : groups_) finish(group);
  }

 private:
  /// Rows that share each load of K and V. Lane l of a state vector belongs to row l % width.
  struct Group {
    Vec row_max, row_sum, rescale;
    int64_t kv_head, first_row, rows;
    int64_t width;  ///< 1, 2 or 4: a group of three repeats its last row.
    float *queries, *accumulators, *scores, *weights;

    [[nodiscard]] int64_t row(int64_t n) const { return first_row + std::min(n, rows - 1); }
  };

  void make_groups() {
    const WorkItem& item = task_.item;
    Group* next = storage_;
    int64_t place = 0;
    for (int64_t kv_head = item.kv_heads.begin; kv_head < item.kv_heads.end; ++kv_head) {
      for (int64_t row = item.rows.begin; row < item.rows.end; row += kGroupRows) {
        Group& group = *next++;
        group.kv_head = kv_head;
        group.first_row = row;
        group.rows = std::min<int64_t>(kGroupRows, item.rows.end - row);
        group.width = group.rows == 3 ? 4 : group.rows;
        group.queries = task_.buffer(&ScratchLayout::queries) + place * keys_.padded_width();
        group.accumulators = task_.buffer(&ScratchLayout::accumulators) + place * values_.padded_width();
        group.scores = task_.buffer(&ScratchLayout::scores) + place * task_.plan.few_rows_block_kv;
        group.weights = task_.buffer(&ScratchLayout::weights) + place * task_.plan.few_rows_block_kv;
        place += group.width;
      }
    }
    groups_ = {storage_, next};
    accumulator_floats_ = place * values_.padded_width();
  }

  void sweep_keys(bool careful) {
    std::fill_n(groups_[0].accumulators, accumulator_floats_, 0.0F);
    for (Group& group : groups_) {
      group.row_max = splat(-kInfinity);
      group.row_sum = Vec{};
    }
    KeyWalk walk(task_);
    PrefetchList first;
    first.add(walk.upcoming(), task_.operands.k, task_.item.kv_heads);
    first.cursor().finish();
    while (walk.advance()) {
      score_block(walk.block());
      weigh_block(walk.block(), walk.upcoming(), careful);
    }
  }

  void score_block(const KeyBlock& block) {
    PrefetchList wanted;
    if (!is_view_of(task_.operands.v, task_.operands.k)) wanted.add(block, task_.operands.v, task_.item.kv_heads);
    PrefetchCursor ahead = wanted.cursor(groups_per_head_);
    keys_.locate(block);
    const Tile tile = survey(task_, task_.item.kv_heads, task_.item.rows, block);
    for (Group& group : groups_) {
      // C1: S = Q K^T
      keys_.score(group.kv_head, group.width, group.queries, group.scores, ahead);
      // V1: P = exp(S - max)
      softmax(group, block, !tile.edge.empty() || tile.live.size() < block.count);
    }
    ahead.finish();
  }

  void weigh_block(const KeyBlock& block, const KeyBlock& upcoming, bool careful) {
    PrefetchList wanted;
    wanted.add(upcoming, task_.operands.k, task_.item.kv_heads);
    PrefetchCursor ahead = wanted.cursor(groups_per_head_);
    values_.locate(block);
    for (const Group& group : groups_) {
      // C2 and V2: O = O * rescale + P V
      const GroupWeights weights{group.weights, careful ? group.scores : nullptr, &group.rescale};
      values_.weigh(group.kv_head, group.width, weights, group.accumulators, ahead);
    }
    ahead.finish();
  }

  void softmax(Group& group, const KeyBlock& block, bool edge) {
    const int64_t count = block.count * group.width;
    const int64_t padded = round_up(block.count, kSums) * group.width;
    if (task_.problem.softcap != 0) apply_softcap(group.scores, count, static_cast<float>(task_.problem.softcap));
    if (edge) apply_bias(group, block.keys_at({0, block.count}));
    // The copies of the last key that pad a block are hidden keys like any other.
    std::fill(group.scores + count, group.scores + padded, -kInfinity);
    met_edge_ |= edge || count < padded;
    if (group.width == 4) exponentiate<4>(group, padded);
    if (group.width == 2) exponentiate<2>(group, padded);
    if (group.width == 1) exponentiate<1>(group, padded);
    if (task_.problem.dropout) apply_dropout(group, block.keys_at({0, block.count}));
  }

  void apply_dropout(const Group& group, std::span<const int32_t> keys) const {
    const Dropout& dropout = task_.problem.dropout;
    const auto gain = static_cast<float>(dropout.gain());
    for (int64_t n = 0; n < group.rows; ++n) {
      const Row row = task_.row(group.kv_head, group.row(n));
      const DropoutStream stream = dropout.stream(task_.item.sequence, row.head, row.query);
      for (int64_t key = 0; key < std::ssize(keys); ++key) {
        group.weights[key * group.width + n] *= stream.draw(keys[key]) >= dropout.threshold() ? gain : 0;
      }
    }
  }

  template <int Rows>
  void exponentiate(Group& group, int64_t count) const {
    online_softmax<1, Rows>(group.scores, count, group.weights, {&group.row_max, &group.row_sum, &group.rescale});
    // The planner has made a block one of P's groups of keys.
    if (task_.plan.arithmetic == Arithmetic::mxfp8) round_to_mxfp8<1, Rows>(group.weights, count);
  }

  void apply_bias(const Group& group, std::span<const int32_t> keys) const {
    float* bias = task_.buffer(&ScratchLayout::bias);
    for (int64_t n = 0; n < group.width; ++n) {
      fill_bias(task_, task_.row(group.kv_head, group.row(n)), keys, bias);
      for (int64_t key = 0; key < std::ssize(keys); ++key) {
        float& score = group.scores[key * group.width + n];
        score = bias[key] == -kInfinity ? bias[key] : score + bias[key];
      }
    }
  }

  void pack_queries(const Group& group) const {
    const Input& q = task_.operands.q;
    const auto scale = static_cast<float>(task_.problem.scale);
    float* plain = task_.buffer(&ScratchLayout::rows);
    for (int64_t n = 0; n < group.width; ++n) {
      const Row row = task_.row(group.kv_head, group.row(n));
      decode_row(q, task_.slot(row), row.head, plain);
      std::fill(plain + q.width, plain + keys_.padded_width(), 0.0F);
      for (int64_t index = 0; index < keys_.padded_width() / kChunk; ++index) {
        Chunk chunk{load(plain + index * kChunk) * scale, load(plain + index * kChunk + kLanes) * scale};
        if (keys_.even_odd()) chunk = to_even_odd(chunk);
        for (int half = 0; half < 2; ++half) {
          store(group.queries + ((2 * index + half) * group.width + n) * kLanes, chunk.vectors[half]);
        }
      }
    }
  }

  void finish(const Group& group) const {
    float* plain = task_.buffer(&ScratchLayout::rows);
    for (int64_t n = 0; n < group.rows; ++n) {
      for (int64_t index = 0; index < values_.padded_width() / kChunk; ++index) {
        const float* first = group.accumulators + (2 * index * group.width + n) * kLanes;
        Chunk chunk{load(first), load(first + group.width * kLanes)};
        if (values_.even_odd()) chunk = from_even_odd(chunk);
        store(plain + index * kChunk, chunk.vectors[0]);
        store(plain + index * kChunk + kLanes, chunk.vectors[1]);
      }
      SoftmaxState state{group.row_max[n], 0};
      for (int64_t lane = n; lane < kLanes; lane += group.width) state.sum += group.row_sum[lane];
      finish_row(task_, group.kv_head, group.row(n), plain, state);
    }
  }

  const Task& task_;
  CacheReader keys_, values_;
  int64_t groups_per_head_;
  Group storage_[kMaxItemRows / kGroupRows];
  std::span<Group> groups_;
  int64_t accumulator_floats_ = 0;
  bool met_edge_ = false;
};

inline void few_rows(const Task& task) { FewRows(task).run(); }

FOURSTROKE_ISA_END
