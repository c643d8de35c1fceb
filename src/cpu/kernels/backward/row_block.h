// The backward pass for one block of rows, over all its tiles of keys. kernel.h draws the five products.
#pragma once

#include "core/softmax_state.h"
#include "cpu/kernels/backward/products.h"
#include "cpu/kernels/mods.h"
#include "cpu/kernels/prefill/panel_scores.h"

FOURSTROKE_ISA_BEGIN

/// float32 sums of dK or dV: for each strip of kPanelRows columns, [key][column].
struct KeySums {
  float* data;
  Range keys;
  int64_t width;

  [[nodiscard]] float* at(int64_t key, int64_t column) const {
    return data + column * keys.size() + (key - keys.begin) * kPanelRows;
  }
};

template <BackwardProducts P>
class RowBlock {
 public:
  /// `task` describes the block as a task of the forward pass, so that the prefill kernel's code can work on it.
  RowBlock(const BackwardTask& pass, const Task& task)
      : pass_(pass),
        task_(task),
        products_(pass, task),
        panels_(ceil_div(task.planned.rows.size(), kPanelRows)),
        q_width_(round_up(task.problem.head_dim, kPanelRows)),
        v_width_(round_up(task.problem.v_head_dim, kPanelRows)),
        stride_(padded_stride(pass.plan.block_rows / P::kRowsInAWord)),
        idle_{nothing_.cursor(), 0} {}

  void run(const KeySums& dk, const KeySums& dv) {
    KeyWalk walk(task_);
    if (walk.upcoming().count == 0 && !pass_.planned.dq) return;
    bool coarse_lse = false;
    for (int64_t index = 0; index < panels_; ++index) coarse_lse |= pack(panel(index));
    if (coarse_lse) recompute_softmax();
    while (walk.advance()) {
      const KeyBlock& block = walk.block();
      products_.load_block(block);
      Range live_rows;
      for (int64_t index = 0; index < panels_; ++index) {
        if (differentiate(panel(index), block))
          live_rows = hull(live_rows, Range{0, kPanelRows}.shifted(index * kPanelRows));
      }
      if (!pass_.planned.dkv || live_rows.empty()) continue;
      add_to_keys(dv, block, live_rows, &BackwardScratch::weights, &BackwardScratch::d_out_columns);
      add_to_keys(dk, block, live_rows, &BackwardScratch::d_scores, &BackwardScratch::q_columns);
    }
    for (int64_t index = 0; index < panels_ && pass_.planned.dq; ++index) write_dq(panel(index));
  }

 private:
  /// lse = row_max + log(row_sum). Beyond this magnitude, float32 keeps too few bits of the second term for exp(S -
  /// lse) to add up to 1. Such an lse is called coarse here.
  static constexpr float kFineLse = 64;

  struct Panel {
    Range rows;
    int64_t first;  ///< The place of its first row in the block.
    float *queries, *d_out, *dq;
    float *reference, *gain, *delta;  ///< P = exp(S - reference) * gain.
  };

  [[nodiscard]] Panel panel(int64_t index) const {
    const int64_t first = index * kPanelRows;
    float* facts = pass_.buffer(&BackwardScratch::row_state) + 3 * first;
    return {rows_of_panel(task_, index),
            first,
            task_.buffer(&ScratchLayout::queries) + first * q_width_,
            pass_.buffer(&BackwardScratch::d_out) + first * v_width_,
            pass_.buffer(&BackwardScratch::dq) + first * q_width_,
            facts,
            facts + kPanelRows,
            facts + 2 * kPanelRows};
  }

  [[nodiscard]] Row row_at(int64_t place) const {
    return task_.row(task_.planned.kv_heads.begin, task_.planned.rows.begin + place);
  }

  /// Packs the panel's Q, dO, lse and delta, and clears its dQ. Returns whether any row's lse is coarse.
  bool pack(const Panel& panel) const {
    const PanelRows rows = rows_in_lanes(task_, panel.rows);
    bool coarse = false;
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      const Row row = rows[lane];
      const Slot slot = task_.slot(row);
      const auto lse = read<float>(pass_.operands.lse.at(slot.batch, row.head, slot.token));
      // A reference of infinity marks a lane without a row or without keys, and makes its weights 0.
      const bool idle = lane >= panel.rows.size() || lse == -kInfinity;
      panel.reference[lane] = idle ? kInfinity : lse;
      panel.gain[lane] = 1;
      panel.delta[lane] = idle ? 0 : read<float>(pass_.deltas.at(slot.batch, row.head, slot.token));
      coarse |= !idle && std::abs(lse) > kFineLse;
    }
    const auto scale = static_cast<float>(P::kScalesQueries ? task_.problem.scale : 1);
    pack_rows(panel, task_.operands.q, scale, panel.queries, &BackwardScratch::q_columns);
    pack_rows(panel, pass_.operands.d_out, 1, panel.d_out, &BackwardScratch::d_out_columns);
    std::fill_n(panel.dq, q_width_ * kPanelRows, 0.0F);
    return coarse;
  }

  /// Packs the rows twice: as a panel into `transposed`, and with columns in the lanes into `strips`.
  void pack_rows(const Panel& panel, const Input& tensor, float factor, float* transposed,
                 int64_t BackwardScratch::*strips) const {
    const int64_t stride = padded_stride(tensor.width);
    const int64_t padded = round_up(tensor.width, kPanelRows);
    const PanelRows lanes = rows_in_lanes(task_, panel.rows);
    float* rows = task_.buffer(&ScratchLayout::staged_rows);
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      const Row ahead = row_at(std::min(panel.first + lane + kRowsAhead, task_.planned.rows.size() - 1));
      if (tensor.rows_are_dense())
        prefetch_bytes(tensor.row(task_.slot(ahead), ahead.head), tensor.width * tensor.dim_stride);
      float* values = rows + lane * stride;
      dequantize_row(tensor, task_.slot(lanes[lane]), lanes[lane].head, values);
      std::fill(values + (panel.reference[lane] == kInfinity ? 0 : tensor.width), values + padded, 0.0F);
      for (int64_t d = 0; d < padded; d += kLanes) store(values + d, load(values + d) * factor);
    }
    P::pack_rows({rows, stride, tensor.width}, transposed, strip_at(strips, 0, panel.first), strip_words());
  }

  [[nodiscard]] int64_t strip_words() const { return pass_.plan.block_rows / P::kRowsInAWord * kPanelRows; }

  [[nodiscard]] float* strip_at(int64_t BackwardScratch::*strips, int64_t column, int64_t row) const {
    return pass_.buffer(strips) + column / kPanelRows * strip_words() + row / P::kRowsInAWord * kPanelRows;
  }

  /// C1, the soft cap, the mods and the bias, as in the forward pass. Also stores the soft cap's derivative.
  TileKeys score(const Task& task, const Panel& panel, const KeyBlock& block, PanelMods& mods, float* scores) {
    TileKeys tile = classify_tile(task, task.planned.kv_heads, panel.rows, block);
    if (task.tables().has_mods() && !tile.live.empty()) tile = mods.mask(tile);
    if (tile.live.empty()) return {};
    products_.score(tile.live, panel.queries, scores, idle_);
    if (const auto cap = static_cast<float>(task.problem.softcap); cap != 0) {
      const int64_t count = tile.live.size() * kPanelRows;
      apply_softcap(scores, count, cap);
      float* slopes = pass_.buffer(&BackwardScratch::slopes);
      for (int64_t at = 0; at < count; at += kLanes) {
        const Vec tangent = load(scores + at) / cap;
        store(slopes + at, 1 - tangent * tangent);
      }
    }
    if (task.tables().score_mod != nullptr) {
      std::copy_n(scores, tile.live.size() * kPanelRows, pass_.buffer(&BackwardScratch::unmodified));
    }
    if (task.tables().has_mods()) {
      mods.modify(scores);
    } else if (!tile.edge.empty()) {
      apply_panel_bias(task, panel.rows, block.keys_at(tile.edge),
                       scores + (tile.edge.begin - tile.live.begin) * kPanelRows);
    }
    return tile;
  }

  /// Computes row_max and row_sum again, over all keys, for rows whose lse is coarse, as under a mask of finfo.min.
  void recompute_softmax() {
    PlannedTask planned = task_.planned;
    planned.keys = {0, kOpen};
    const Task whole = task_.with(planned);
    Vec maxima[kMaxTaskRows / kLanes];
    Vec sums[kMaxTaskRows / kLanes] = {};
    for (Vec& maximum : maxima) maximum = splat(-kInfinity);
    float* scores = task_.buffer(&ScratchLayout::scores);
    for (KeyWalk walk(whole); walk.advance();) {
      products_.load_block(walk.block());
      for (int64_t index = 0; index < panels_; ++index) {
        PanelMods mods(whole, panel(index).rows, walk.block());
        const int64_t count = score(whole, panel(index), walk.block(), mods, scores).live.size() * kPanelRows;
        Vec rescale[2];
        online_softmax<2>(scores, count, scores, {maxima + 2 * index, sums + 2 * index, rescale});
      }
    }
    for (int64_t n = 0; n < planned.rows.size(); ++n) {
      const Panel owner = panel(n / kPanelRows);
      float& reference = owner.reference[n % kPanelRows];
      if (std::abs(reference) <= kFineLse || !is_finite(reference)) continue;
      const SoftmaxState state =
          with_sink(task_, row_at(n).head, {maxima[n / kLanes][n % kLanes], sums[n / kLanes][n % kLanes]});
      reference = state.max;
      owner.gain[n % kPanelRows] = 1 / state.sum;
    }
  }

  /// Stores the panel's P and dS for add_to_keys(), and adds to its dQ. Returns false if it sees no key of the tile.
  bool differentiate(const Panel& panel, const KeyBlock& block) {
    float* scores = task_.buffer(&ScratchLayout::scores);
    float* gradients = pass_.buffer(&BackwardScratch::panel_gradients);
    float* weights = pass_.buffer(&BackwardScratch::weights) + panel.first / P::kRowsInAWord;
    float* d_scores = pass_.buffer(&BackwardScratch::d_scores) + panel.first / P::kRowsInAWord;
    PanelMods mods(task_, panel.rows, block);
    const auto [live, edge] = score(task_, panel, block, mods, scores);
    for (const Range hidden : {Range{0, live.begin}, Range{live.end, block.count}}) {
      for (int64_t key = hidden.begin; key < hidden.end; ++key) {
        std::fill_n(weights + key * stride_, kPanelRows / P::kRowsInAWord, 0.0F);
        std::fill_n(d_scores + key * stride_, kPanelRows / P::kRowsInAWord, 0.0F);
      }
    }
    if (live.empty()) return false;

    products_.differentiate_weights(live, panel.d_out, gradients, idle_);
    weights += live.begin * stride_;
    d_scores += live.begin * stride_;
    const Problem& problem = task_.problem;
    if (edge.empty() && !problem.dropout && problem.softcap == 0 && !pass_.operands.d_mask) {
      differentiate_softmax<false>(panel, block.keys_at(live), weights, d_scores);
    } else {
      differentiate_softmax<true>(panel, block.keys_at(live), weights, d_scores);
    }
    if (task_.tables().score_mod != nullptr) differentiate_mod(panel, mods, live.size(), d_scores);
    if (pass_.planned.dq) {
      products_.add_to_queries({live, edge}, {scores, gradients, nullptr, {splat(1), splat(1)}}, panel.dq, idle_);
    }
    return true;
  }

  /// Turns the panel's dP into dS in place, and copies P and dS into the block's arrays. Without Extras there is no
  /// hidden key, dropout, soft cap or gradient of the mask.
  template <bool Extras>
  void differentiate_softmax(const Panel& panel, std::span<const int32_t> keys, float* weights, float* d_scores) const {
    const float* scores = task_.buffer(&ScratchLayout::scores);
    float* gradients = pass_.buffer(&BackwardScratch::panel_gradients);
    const bool capped = Extras && task_.problem.softcap != 0 && task_.tables().score_mod == nullptr;
    const float* slopes = capped ? pass_.buffer(&BackwardScratch::slopes) : nullptr;
    float* kept = Extras && task_.problem.dropout ? pass_.buffer(&BackwardScratch::kept) : nullptr;
    if (kept != nullptr) {
      std::fill_n(kept, keys.size() * kPanelRows, 1.0F);
      apply_panel_dropout(task_, panel.rows, keys, kept);
    }
    const int64_t stride = stride_;
    for (int64_t key = 0; key < std::ssize(keys); ++key) {
      const int64_t at = key * kPanelRows;
      Vec p[2] = {load(scores + at) - load(panel.reference),
                  load(scores + at + kLanes) - load(panel.reference + kLanes)};
      exp_nonpositive(p);
      Vec ds[2];
      FOURSTROKE_UNROLL
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        const Vec factor = kept != nullptr ? load(kept + at + lane) : splat(1);
        Vec weight = p[lane / kLanes] * load(panel.gain + lane);
        Vec gradient = weight * (load(gradients + at + lane) * factor - load(panel.delta + lane));
        if constexpr (Extras) {
          const Ints hidden = (load(scores + at + lane) == -kInfinity) | (load(panel.reference + lane) == kInfinity);
          if (pass_.operands.d_mask && pass_.planned.dq)
            add_to_mask(panel, lane, keys[key], hidden != 0 ? Vec{} : gradient);
          if (slopes != nullptr) gradient *= load(slopes + at + lane);
          gradient = hidden != 0 ? Vec{} : gradient;
          weight = hidden != 0 ? Vec{} : weight * factor;
        }
        store(gradients + at + lane, gradient);
        ds[lane / kLanes] = gradient;
        p[lane / kLanes] = weight;
      }
      P::store_weights(d_scores + key * stride, ds);
      P::store_weights(weights + key * stride, p);
    }
  }

  /// Takes dS back through the ScoreMod, and only then through the soft cap, which came before it.
  [[gnu::noinline]] void differentiate_mod(const Panel& panel, const PanelMods& mods, int64_t keys,
                                           float* d_scores) const {
    const float* scores = task_.buffer(&ScratchLayout::scores);
    float* gradients = pass_.buffer(&BackwardScratch::panel_gradients);
    const float* slopes = task_.problem.softcap != 0 ? pass_.buffer(&BackwardScratch::slopes) : nullptr;
    mods.differentiate(pass_.buffer(&BackwardScratch::unmodified), gradients, pass_.planned.dq);
    for (int64_t key = 0; key < keys; ++key) {
      Vec ds[2];
      FOURSTROKE_UNROLL
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        const int64_t at = key * kPanelRows + lane;
        const Ints hidden = (load(scores + at) == -kInfinity) | (load(panel.reference + lane) == kInfinity);
        const Vec gradient = slopes != nullptr ? load(gradients + at) * load(slopes + at) : load(gradients + at);
        ds[lane / kLanes] = hidden != 0 ? Vec{} : gradient;
        store(gradients + at, ds[lane / kLanes]);
      }
      P::store_weights(d_scores + key * stride_, ds);
    }
  }

  void add_to_mask(const Panel& panel, int64_t first_lane, int64_t key, Vec gradient) const {
    const int64_t group = task_.problem.group;
    Row row = row_at(panel.first + first_lane);
    const int64_t last_head = (task_.planned.kv_heads.begin + 1) * group - 1;
    for (int64_t n = 0; n < std::min<int64_t>(kLanes, panel.rows.size() - first_lane); ++n) {
      std::byte* element = pass_.operands.d_mask.at(task_.planned.sequence, row.head, row.query, key);
      write(element, read<float>(element) + gradient[n]);
      row = row.head < last_head ? Row{row.query, row.head + 1} : Row{row.query + 1, last_head + 1 - group};
    }
  }

  /// sums += weights^T strips, over these rows of the block: dV from P and dO, or dK from dS and Q.
  [[gnu::noinline]] void add_to_keys(const KeySums& sums, const KeyBlock& block, Range rows,
                                     int64_t BackwardScratch::*weights, int64_t BackwardScratch::*strips) {
    P::arrange_weights(pass_.buffer(weights), block.count, stride_);
    const Matrix by_key{pass_.buffer(weights) + rows.begin / P::kRowsInAWord, stride_, rows.size() / P::kRowsInAWord};
    for (int64_t column = 0; column < sums.width; column += kPanelRows) {
      P::add_to_keys(by_key, block.count, strip_at(strips, column, rows.begin), sums.at(block.keys[0], column), idle_);
    }
  }

  void write_dq(const Panel& panel) const {
    float scales[kPanelRows];
    std::fill_n(scales, kPanelRows, static_cast<float>(task_.problem.scale));
    write_panel(task_, panel.dq, scales, rows_in_lanes(task_, panel.rows), panel.rows.size(), pass_.operands.dq);
  }

  const BackwardTask& pass_;
  const Task& task_;
  P products_;
  int64_t panels_, q_width_, v_width_;
  int64_t stride_;  ///< From one key to the next in the block's P and dS.
  PrefetchList nothing_;
  PacedPrefetch idle_;  ///< The microkernel needs one, and this pass prefetches nothing through it.
};

FOURSTROKE_ISA_END
