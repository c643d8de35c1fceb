// Where the kernels call a MaskMod and a ScoreMod. Nothing here is inlined into them, so that other calls pay for one
// test in each tile and no more.
#pragma once

#include "cpu/coverage.h"
#include "cpu/kernels/prefill/panel_scores.h"

FOURSTROKE_ISA_BEGIN

[[gnu::noinline]] inline void add_biases(const float* bias, int64_t count, float* scores) {
  for (int64_t n = 0; n < count; n += kLanes) store(scores + n, add_bias(load(scores + n), load(bias + n)));
}

/// The mods' work on one panel and one tile. Elsewhere the bias goes straight onto the scores. Here it is gathered in a
/// buffer before C1, since it says which keys C1 can leave out, and which pairs a ScoreMod need not care about.
class PanelMods {
 public:
  PanelMods(const Task& task, Range rows, const KeyBlock& block) : task_(task), rows_(rows), block_(block) {}

  /// Before C1. Gives the keys that remain of those that classify_tile() has found.
  [[gnu::noinline]] TileKeys mask(TileKeys keys) {
    const PanelRows lanes = rows_in_lanes(task_, rows_);
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      heads_[lane] = static_cast<int32_t>(lanes[lane].head);
      queries_[lane] = static_cast<int32_t>(lanes[lane].query);
    }
    live_ = keys.live;
    MaskMod* mod = task_.tables().mask_mod;
    const bool masked = mod != nullptr && mod->mask(tile(), bias_at(live_.begin));
    if (masked) {
      fill_spare_lanes(bias_at(live_.begin));
      while (!live_.empty() && is_hidden(live_.begin)) ++live_.begin;
      while (!live_.empty() && is_hidden(live_.end - 1)) --live_.end;
      if (live_.empty()) return {};
    }
    if (const Range edge = intersect(keys.edge, live_); !edge.empty()) {
      if (!masked) std::fill(bias_at(live_.begin), bias_at(live_.end), 0.0F);
      apply_panel_bias(task_, rows_, block_.keys_at(edge), bias_at(edge.begin));
      biased_ = true;
    }
    biased_ |= masked;
    // A ScoreMod may hide any key, so with one the whole tile is an edge.
    return {live_, biased_ || task_.tables().score_mod != nullptr ? live_ : Range{}};
  }

  /// After C1 and the soft cap.
  [[gnu::noinline]] void modify(float* scores) const {
    if (ScoreMod* mod = task_.tables().score_mod) {
      mod->modify(tile(), scores);
      fill_spare_lanes(scores);
    }
    if (biased_) add_biases(bias_at(live_.begin), live_.size() * kPanelRows, scores);
  }

  void differentiate(const float* unmodified, float* gradients, bool accumulate) const {
    task_.tables().score_mod->differentiate(tile(), unmodified, gradients, accumulate);
  }

 private:
  [[nodiscard]] float* bias_at(int64_t place) const {
    return task_.buffer(&ScratchLayout::tile_bias) + place * kPanelRows;
  }

  [[nodiscard]] ScoreTile tile() const {
    const auto count = static_cast<std::size_t>(rows_.size());
    return {.sequence = task_.planned.sequence,
            .q_offset = task_.sequence.q_offset,
            .heads = {heads_, count},
            .queries = {queries_, count},
            .keys = block_.keys_at(live_),
            .row_stride = 1,
            .key_stride = kPanelRows,
            .bias = biased_ ? bias_at(live_.begin) : nullptr,
            .worker = task_.worker->number()};
  }

  /// Whether all rows of the panel have this key hidden.
  [[nodiscard]] bool is_hidden(int64_t place) const {
    return periodic_max<1>(max(load(bias_at(place)), load(bias_at(place) + kLanes)))[0] == -kInfinity;
  }

  /// Spare lanes must repeat the last row, and a mod does not know of them.
  void fill_spare_lanes(float* panel) const {
    const int64_t count = rows_.size();
    for (int64_t key = 0; count < kPanelRows && key < live_.size(); ++key, panel += kPanelRows) {
      std::fill(panel + count, panel + kPanelRows, panel[count - 1]);
    }
  }

  const Task& task_;
  Range rows_;
  const KeyBlock& block_;
  Range live_;
  bool biased_ = false;
  int32_t heads_[kPanelRows], queries_[kPanelRows];
};

/// The same for the decode kernel, whose tile holds all rows of its task, each with its keys side by side.
class DecodeMods {
 public:
  explicit DecodeMods(const Task& task) : task_(task) {}

  /// Fills `bias` and returns true if the MaskMod hides anything. Comes first for each tile.
  [[gnu::noinline]] bool mask(std::span<const int32_t> keys, float* bias) {
    if (rows_ == 0) name_rows();
    MaskMod* mod = task_.tables().mask_mod;
    return mod != nullptr && mod->mask(tile(keys, nullptr), bias);
  }

  [[gnu::noinline]] void modify(std::span<const int32_t> keys, const float* bias, float* scores) const {
    if (ScoreMod* mod = task_.tables().score_mod) mod->modify(tile(keys, bias), scores);
    for (std::size_t n = 0; bias != nullptr && n < rows_; ++n) {
      add_biases(bias + n * kScoreStride, std::ssize(keys), scores + n * kScoreStride);
    }
  }

 private:
  void name_rows() {
    const PlannedTask& planned = task_.planned;
    for (int64_t kv_head = planned.kv_heads.begin; kv_head < planned.kv_heads.end; ++kv_head) {
      for (int64_t number = planned.rows.begin; number < planned.rows.end; ++number, ++rows_) {
        const Row row = task_.row(kv_head, number);
        heads_[rows_] = static_cast<int32_t>(row.head);
        queries_[rows_] = static_cast<int32_t>(row.query);
      }
    }
  }

  [[nodiscard]] ScoreTile tile(std::span<const int32_t> keys, const float* bias) const {
    return {.sequence = task_.planned.sequence,
            .q_offset = task_.sequence.q_offset,
            .heads = {heads_, rows_},
            .queries = {queries_, rows_},
            .keys = keys,
            .row_stride = kScoreStride,
            .key_stride = 1,
            .bias = bias,
            .worker = task_.worker->number()};
  }

  static_assert(kMaxTaskRows <= ScoreTile::kMaxRows && kMaxBlockKv <= ScoreTile::kMaxKeys);

  const Task& task_;
  std::size_t rows_ = 0;
  int32_t heads_[kMaxTaskRows], queries_[kMaxTaskRows];
};

FOURSTROKE_ISA_END
