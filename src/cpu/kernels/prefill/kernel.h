// The prefill kernel, for tasks with many rows. It has the loop order of FlashAttention-2: a task keeps its rows of Q
// and O, tiles of K and V stream past them, and O is divided by row_sum only once, at the end.
//
// A panel is as many rows as two vectors have lanes. Each row stays in its lane throughout, so Q, S, P and O are stored
// transposed, and the softmax needs no sums across lanes.
//
//                head_dim                 rows                   rows
//              +----------+             +------+               +------+
//         keys |    K     |  x head_dim | Q^T  |  =       keys | S^T  |    C1; V1 then turns S into P
//              +----------+             +------+               +------+
//                  keys                   rows                   rows
//              +----------+             +------+               +------+
//   v_head_dim |   V^T    |  x     keys | P^T  |  = v_head_dim | O^T  |    C2; V2 adds it to the rescaled O so far
//              +----------+             +------+               +------+
//                 a tile                a panel                a panel
//
// A row and a key cost 2 * (head_dim + v_head_dim) operations. With 256 rows, that is 256 operations for each byte of
// 16-bit K and V, so arithmetic is the bound. Each tile is therefore packed once, and then one panel after the other
// takes all four strokes on it. microkernel.h counts the loads and registers of the products.
#pragma once

#include "cpu/coverage.h"
#include "cpu/kernels/mods.h"
#include "cpu/kernels/prefill/panel_scores.h"
#include "cpu/kernels/prefill/products.h"
#include "cpu/kernels/softmax.h"

FOURSTROKE_ISA_BEGIN

template <Products P>
class Prefill {
 public:
  explicit Prefill(const Task& task)
      : task_(task),
        products_(task),
        kv_head_(task.planned.kv_heads.begin),
        panels_(ceil_div(task.planned.rows.size(), kPanelRows)),
        q_floats_(kPanelRows * round_up(task.problem.head_dim, kLanes)),
        o_floats_(kPanelRows * round_up(task.problem.v_head_dim, kLanes)) {}

  void run() {
    for (int64_t index = 0; index < panels_; ++index) {
      products_.pack_queries(rows_in_lanes(task_, panel(index).rows), panel(index).queries);
    }
    sweep_keys(/*skip_hidden=*/false);
    // all_finite() says why a second sweep may be needed.
    if (met_edge_ && !all_finite(panel(0).accumulators, panels_ * o_floats_)) sweep_keys(/*skip_hidden=*/true);
    for (int64_t index = 0; index < panels_; ++index) finish(panel(index));
  }

 private:
  struct Panel {
    Range rows;
    float *queries, *accumulators;
    Vec *row_max, *row_sum;
  };

  [[nodiscard]] Panel panel(int64_t index) const {
    return {rows_of_panel(task_, index), task_.buffer(&ScratchLayout::queries) + index * q_floats_,
            task_.buffer(&ScratchLayout::accumulators) + index * o_floats_,
            task_.buffer<Vec>(&ScratchLayout::row_max) + 2 * index,
            task_.buffer<Vec>(&ScratchLayout::row_sum) + 2 * index};
  }

  void sweep_keys(bool skip_hidden) {
    std::fill_n(panel(0).accumulators, panels_ * o_floats_, 0.0F);
    for (int64_t n = 0; n < 2 * panels_; ++n) {
      panel(0).row_max[n] = splat(-kInfinity);
      panel(0).row_sum[n] = Vec{};
    }
    for (KeyWalk walk(task_); walk.advance();) {
      const KeyBlock& block = walk.block();
      products_.load_block(block);
      PrefetchList upcoming;
      if (prefetch_pays()) upcoming.add_upcoming(task_, walk);
      if (walk.upcoming().count == 0) upcoming.add_rows(task_);
      // The prefetches are spread evenly over the register tiles of both products of all panels.
      const int64_t steps = panels_ * ceil_div(block.count + task_.problem.v_head_dim, kRegisterRows);
      PacedPrefetch ahead{upcoming.cursor(), ceil_div(upcoming.lines(), steps)};
      for (int64_t index = 0; index < panels_; ++index) attend(panel(index), block, skip_hidden, ahead);
    }
  }

  [[nodiscard]] bool prefetch_pays() const {
    return task_.plan.chip.tuning.prefetch_across_pages || task_.operands.k.token_stride % kPageBytes != 0;
  }

  void attend(const Panel& panel, const KeyBlock& block, bool skip_hidden, PacedPrefetch& ahead) {
    const TileKeys keys = classify_tile(task_, task_.planned.kv_heads, panel.rows, block);
    const bool has_mods = task_.tables().has_mods();
    PanelMods mods(task_, panel.rows, block);
    const auto [live, edge] = has_mods && !keys.live.empty() ? mods.mask(keys) : keys;
    if (live.empty()) return;
    float* scores = task_.buffer(&ScratchLayout::scores);
    PanelWeights tile{
        scores, skip_hidden || P::kNeedsScores ? task_.buffer(&ScratchLayout::weights) : scores, panel.row_sum, {}};

    // C1: S = Q K^T
    products_.score(live, panel.queries, scores, ahead);

    // V1: P = exp(S - max)
    if (const double cap = task_.problem.softcap; cap != 0) {
      apply_softcap(scores, live.size() * kPanelRows, static_cast<float>(cap));
    }
    met_edge_ |= !edge.empty();
    if (has_mods) {
      mods.modify(scores);
    } else if (!edge.empty()) {
      apply_panel_bias(task_, panel.rows, block.keys_at(edge), scores + (edge.begin - live.begin) * kPanelRows);
    }
    panel_softmax(scores, live.size(), tile.weights, {panel.row_max, panel.row_sum, tile.rescale});
    if (task_.problem.dropout) apply_panel_dropout(task_, panel.rows, block.keys_at(live), tile.weights);

    // C2 and V2: O = O * rescale + P V
    products_.accumulate(block, live, tile, skip_hidden && !edge.empty(), panel.accumulators, ahead);
  }

  /// Writes the rows of the result. Under split-KV it writes partial results instead: O undivided, with its state.
  void finish(const Panel& panel) const {
    products_.finish(panel.accumulators);
    const PanelRows rows = rows_in_lanes(task_, panel.rows);
    const bool partial = task_.planned.split_rows >= 0;
    float factors[kPanelRows];
    std::byte* partials[kPanelRows];
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      const SoftmaxState state{panel.row_max[lane / kLanes][lane % kLanes],
                               panel.row_sum[lane / kLanes][lane % kLanes]};
      factors[lane] = partial ? 1 : close_row(task_, rows[lane], state);
      if (!partial) continue;
      float* row = task_.partial(kv_head_, std::min(panel.rows.begin + lane, panel.rows.end - 1));
      write(state_of_partial(task_, row), state);
      partials[lane] = reinterpret_cast<std::byte*>(row);
    }
    if (!partial) return write_panel(task_, panel.accumulators, factors, rows, panel.rows.size(), task_.operands.out);
    scatter_panel<DType::float32>(panel.accumulators, round_up(task_.problem.v_head_dim, kLanes), factors, partials);
  }

  const Task& task_;
  P products_;
  int64_t kv_head_, panels_;
  int64_t q_floats_, o_floats_;  ///< Of one panel.
  bool met_edge_ = false;        ///< Whether any row may have met a key that it does not see.
};

template <Products P>
void prefill(const Task& task) {
  Prefill<P>(task).run();
}

FOURSTROKE_ISA_END
