// The many-row kernel, for prefill. It is bound by arithmetic: each key block is widened to float32 once for all the
// task's rows, then each panel of rows takes the four strokes while its Q, scores and O are in L1.
#pragma once

#include "cpu/coverage.h"
#include "cpu/kernels/bias.h"
#include "cpu/kernels/panel_products.h"
#include "cpu/kernels/results.h"
#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN

class ManyRows {
 public:
  explicit ManyRows(const Task& task)
      : task_(task),
        kv_head_(task.item.kv_heads.begin),
        panels_(ceil_div(task.item.rows.size(), kPanelRows)),
        q_floats_(kPanelRows * round_up(task.problem.head_dim, kLanes)),
        o_floats_(kPanelRows * round_up(task.problem.v_head_dim, kLanes)) {}

  void run() {
    for (int64_t index = 0; index < panels_; ++index) pack_queries(panel(index));
    sweep_keys(false);
    if (met_edge_ && !all_finite(panel(0).accumulators, panels_ * o_floats_)) sweep_keys(true);
    for (int64_t index = 0; index < panels_; ++index) finish(panel(index));
  }

 private:
  static constexpr int kRowsAhead = 6;

  struct Panel {
    Range rows;
    float *queries, *accumulators;
    Vec *row_max, *row_sum;
  };

  [[nodiscard]] Panel panel(int64_t index) const {
    return {intersect(Range{0, kPanelRows}.shifted(task_.item.rows.begin + index * kPanelRows), task_.item.rows),
            task_.buffer(&ScratchLayout::queries) + index * q_floats_,
            task_.buffer(&ScratchLayout::accumulators) + index * o_floats_,
            task_.buffer<Vec>(&ScratchLayout::row_max) + 2 * index,
            task_.buffer<Vec>(&ScratchLayout::row_sum) + 2 * index};
  }

  void sweep_keys(bool careful) {
    std::fill_n(panel(0).accumulators, panels_ * o_floats_, 0.0F);
    for (int64_t n = 0; n < 2 * panels_; ++n) {
      panel(0).row_max[n] = splat(-kInfinity);
      panel(0).row_sum[n] = Vec{};
    }
    const Operands& operands = task_.operands;
    for (KeyWalk walk(task_); walk.advance();) {
      const KeyBlock& block = walk.block();
      const Matrix keys = widen_block(block, operands.k, task_.buffer(&ScratchLayout::keys));
      const Matrix values = is_view_of(operands.v, operands.k)
                                ? Matrix{keys.data, keys.pitch, operands.v.width}
                                : widen_block(block, operands.v, task_.buffer(&ScratchLayout::values));
      PrefetchList upcoming;
      upcoming.add(walk.upcoming(), operands.k, task_.item.kv_heads);
      if (values.data != keys.data) upcoming.add(walk.upcoming(), operands.v, task_.item.kv_heads);
      const int64_t tiles = panels_ * ceil_div(block.count + values.width, kTileRows);
      PacedPrefetch ahead{upcoming.cursor(), ceil_div(upcoming.lines(), tiles)};
      for (int64_t index = 0; index < panels_; ++index) attend(panel(index), block, keys, values, careful, ahead);
    }
  }

  void attend(const Panel& panel, const KeyBlock& block, Matrix keys, Matrix values, bool careful,
              PacedPrefetch& ahead) {
    const auto [live, edge] = survey(task_, task_.item.kv_heads, panel.rows, block);
    if (live.empty()) return;
    float* scores = task_.buffer(&ScratchLayout::scores);
    float* weights = careful ? task_.buffer(&ScratchLayout::weights) : scores;

    // C1: S = Q K^T
    multiply_keys(keys.from_row(live.begin), live.size(), panel.queries, scores, ahead);

    // V1: P = exp(S - max)
    if (const double cap = task_.problem.softcap; cap != 0) {
      apply_softcap(scores, live.size() * kPanelRows, static_cast<float>(cap));
    }
    if (!edge.empty()) apply_bias(panel.rows, block.keys_at(edge), scores + (edge.begin - live.begin) * kPanelRows);
    Vec rescale[2];
    online_softmax<2>(scores, live.size() * kPanelRows, weights, {panel.row_max, panel.row_sum, rescale});

    // C2 and V2: O = O * rescale + P V
    const ValueProduct product{values.from_row(live.begin), live.size(), weights, rescale, panel.accumulators};
    careful && !edge.empty() ? multiply_visible_values(product, scores) : multiply_values(product, ahead);
  }

  Matrix widen_block(const KeyBlock& block, const Heads& tensor, float* buffer) const {
    const std::byte* rows[kMaxBlockKv];
    block.locate(tensor, kv_head_, rows);
    const int64_t pitch = row_pitch(tensor.width);
    for (int key = 0; key < block.count; ++key) {
      // Strided rows crowd into a few sets of L2, so by now most have moved on to L3.
      prefetch_row(tensor, rows[std::min(key + kRowsAhead, block.count - 1)]);
      widen_row(tensor, rows[key], buffer + key * pitch);
    }
    return {buffer, pitch, tensor.width};
  }

  void apply_bias(Range rows, std::span<const int32_t> keys, float* scores) {
    met_edge_ = true;
    float* bias = task_.buffer(&ScratchLayout::bias);
    for (int64_t n = 0; n < kPanelRows; ++n) {
      fill_bias(task_, task_.row(kv_head_, std::min(rows.begin + n, rows.end - 1)), keys, bias + n * kBiasPitch);
    }
    for (int64_t first = 0; first < std::ssize(keys); first += kLanes) {
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        Vec columns[kLanes];
        load_transposed(bias + lane * kBiasPitch + first, kBiasPitch, columns);
        FOURSTROKE_UNROLL
        for (int n = 0; n < kLanes; ++n) {
          float* score = scores + (first + n) * kPanelRows + lane;
          if (first + n < std::ssize(keys)) store(score, add_bias(load(score), columns[n]));
        }
      }
    }
  }

  template <class Byte>
  [[nodiscard]] Byte* row_of(const BasicHeads<Byte>& tensor, int64_t index) const {
    const Row row = task_.row(kv_head_, index);
    return tensor.row(task_.item.sequence, task_.sequence.q_begin + row.query, row.head);
  }

  /// Spare lanes repeat the last row. The scale goes into Q, where it costs least.
  void pack_queries(const Panel& panel) const {
    const Heads& q = task_.operands.q;
    const int64_t pitch = row_pitch(q.width);
    const auto scale = static_cast<float>(task_.problem.scale);
    float* rows = task_.buffer(&ScratchLayout::rows);
    for (int64_t n = 0; n < kPanelRows; ++n) {
      prefetch_row(q, row_of(q, std::min(panel.rows.begin + n + kRowsAhead, task_.item.rows.end - 1)));
      widen_row(q, row_of(q, std::min(panel.rows.begin + n, panel.rows.end - 1)), rows + n * pitch);
    }
    for (int64_t d = 0; d < q.width; d += kLanes) {
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        Vec columns[kLanes];
        load_transposed(rows + lane * pitch + d, pitch, columns);
        FOURSTROKE_UNROLL
        for (int n = 0; n < kLanes; ++n) store(panel.queries + (d + n) * kPanelRows + lane, columns[n] * scale);
      }
    }
  }

  void finish(const Panel& panel) const {
    const int64_t width = task_.problem.v_head_dim;
    const int64_t pitch = row_pitch(width);
    float* rows = task_.buffer(&ScratchLayout::rows);
    for (int64_t row = panel.rows.begin; row < panel.rows.end && task_.item.split < 0; ++row) {
      prefetch_row(task_.operands.out, row_of(task_.operands.out, row));
    }
    for (int64_t d = 0; d < width; d += kLanes) {
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        Vec pieces[kLanes];
        load_transposed(panel.accumulators + d * kPanelRows + lane, kPanelRows, pieces);
        FOURSTROKE_UNROLL
        for (int n = 0; n < kLanes; ++n) store(rows + (lane + n) * pitch + d, pieces[n]);
      }
    }
    for (int64_t n = 0; n < panel.rows.size(); ++n) {
      const SoftmaxState state{panel.row_max[n / kLanes][n % kLanes], panel.row_sum[n / kLanes][n % kLanes]};
      finish_row(task_, kv_head_, panel.rows.begin + n, rows + n * pitch, state);
    }
  }

  const Task& task_;
  int64_t kv_head_, panels_;
  int64_t q_floats_, o_floats_;  ///< In one panel.
  bool met_edge_ = false;
};

inline void many_rows(const Task& task) { ManyRows(task).run(); }

FOURSTROKE_ISA_END
