// The kernel of key_mass(). A weight needs its row's whole sum, so there are two sweeps, and each is C1 and V1 of the
// prefill kernel. The first finds each row's maximum and sum. The second computes the weights and adds them up by key.
#pragma once

#include "cpu/kernels/mods.h"
#include "cpu/kernels/prefill/products.h"
#include "cpu/key_mass.h"

FOURSTROKE_ISA_BEGIN

template <Products P>
class KeyMass {
 public:
  KeyMass(const Task& task, const KeyMassSweep& sweep)
      : task_(task),
        sweep_(sweep),
        products_(task),
        panels_(ceil_div(task.planned.rows.size(), kPanelRows)),
        idle_{nothing_.cursor(), 0} {}

  void run() {
    KeyWalk walk(task_);
    // Without keys there is nothing to add, but the first sweep must still write the rows' states.
    if (walk.upcoming().count == 0 && sweep_.mass) return;
    for (int64_t index = 0; index < panels_; ++index) {
      products_.pack_queries(rows_in_lanes(task_, rows_of_panel(task_, index)), queries_of(index));
    }
    sweep_.mass ? sum_weights(walk) : find_states(walk);
  }

 private:
  [[nodiscard]] float* queries_of(int64_t panel) const {
    return task_.buffer(&ScratchLayout::queries) + panel * kPanelRows * round_up(task_.problem.head_dim, kLanes);
  }

  [[nodiscard]] Row row_at(int64_t place) const {
    return task_.row(task_.planned.kv_heads.begin, task_.planned.rows.begin + place);
  }

  /// C1, and all that happens to a score before the softmax. Returns the live keys.
  Range score(int64_t panel, const KeyBlock& block, float* scores) {
    const Range rows = rows_of_panel(task_, panel);
    PanelMods mods(task_, rows, block);
    TileKeys keys = classify_tile(task_, task_.planned.kv_heads, rows, block);
    if (!keys.live.empty()) keys = mods.mask(keys);
    if (keys.live.empty()) return {};
    products_.score(keys.live, queries_of(panel), scores, idle_);
    if (const double cap = task_.problem.softcap; cap != 0) {
      apply_softcap(scores, keys.live.size() * kPanelRows, static_cast<float>(cap));
    }
    mods.modify(scores);
    return keys.live;
  }

  void find_states(KeyWalk& walk) {
    Vec maxima[kMaxTaskRows / kLanes];
    Vec sums[kMaxTaskRows / kLanes] = {};
    for (Vec& maximum : maxima) maximum = splat(-kInfinity);
    float* scores = task_.buffer(&ScratchLayout::scores);
    while (walk.advance()) {
      products_.load_block(walk.block());
      for (int64_t index = 0; index < panels_; ++index) {
        const Range live = score(index, walk.block(), scores);
        Vec rescale[2];
        if (!live.empty()) panel_softmax(scores, live.size(), scores, {maxima + 2 * index, sums + 2 * index, rescale});
      }
    }
    for (int64_t n = 0; n < task_.planned.rows.size(); ++n) {
      sweep_.states[n] =
          with_sink(task_, row_at(n).head, {maxima[n / kLanes][n % kLanes], sums[n / kLanes][n % kLanes]});
    }
  }

  /// A tile's weights are first summed over the task's rows alone, so that rounding errors grow slowly with the length.
  void sum_weights(KeyWalk& walk) {
    const int64_t rows = task_.planned.rows.size();
    float references[kMaxTaskRows] = {};
    float gains[kMaxTaskRows] = {};
    for (int64_t n = 0; n < panels_ * kPanelRows; ++n) {
      const SoftmaxState state = sweep_.states[std::min(n, rows - 1)];
      references[n] = state.empty() ? 0 : state.max;
      gains[n] = state.empty() ? 0 : 1 / state.sum;
    }
    float* scores = task_.buffer(&ScratchLayout::scores);
    float* sums = task_.buffer(&ScratchLayout::accumulators);
    const int64_t heads = std::min(task_.problem.group, rows);
    while (walk.advance()) {
      const KeyBlock& block = walk.block();
      products_.load_block(block);
      std::fill_n(sums, heads * kScoreStride, 0.0F);
      for (int64_t index = 0; index < panels_; ++index) {
        const Range live = score(index, block, scores);
        const int64_t first = index * kPanelRows;
        for (int64_t place = first; place < std::min(first + kPanelRows, rows); place += kLanes) {
          add_weights(scores + place - first, live, place, load(references + place), load(gains + place));
        }
      }
      for (int64_t n = 0; n < heads; ++n) add_to_mass(row_at(n).head, block, sums + n * kScoreStride);
    }
  }

  /// For one vector of rows, which begins at `place` among the task's. Rows a group apart belong to the same head.
  [[gnu::noinline]] void add_weights(const float* scores, Range live, int64_t place, Vec reference, Vec gain) const {
    const int64_t lanes = std::min<int64_t>(kLanes, task_.planned.rows.size() - place);
    const int64_t group = task_.problem.group;
    float* sums = task_.buffer(&ScratchLayout::accumulators) + live.begin;
    float* sums_of[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) sums_of[lane] = sums + (place + lane) % group * kScoreStride;
    for (int64_t key = 0; key < live.size(); key += kLanes) {
      Vec weights[kLanes];
      FOURSTROKE_UNROLL
      for (int first = 0; first < kLanes; first += 4) {
        Vec x[4];
        FOURSTROKE_UNROLL
        for (int n = 0; n < 4; ++n) {
          const int64_t own = key + first + n;
          x[n] = own < live.size() ? load(scores + own * kPanelRows) - reference : splat(-kInfinity);
        }
        exp_nonpositive(x);
        FOURSTROKE_UNROLL
        for (int n = 0; n < 4; ++n) weights[first + n] = x[n] * gain;
      }
      // If all lanes hold rows of one head, adding them up is cheaper than a transpose.
      if (group == 1 && lanes == kLanes) {
        store(sums + key, load(sums + key) + lane_sums(weights));
        continue;
      }
      transpose(weights);
      for (int lane = 0; lane < lanes; ++lane) store(sums_of[lane] + key, load(sums_of[lane] + key) + weights[lane]);
    }
  }

  void add_to_mass(int64_t head, const KeyBlock& block, const float* sums) const {
    for (int n = 0; n < block.count; ++n) {
      std::byte* mass = sweep_.mass.at(task_.planned.sequence, head, block.keys[n]);
      write(mass, read<float>(mass) + sums[n]);
    }
  }

  const Task& task_;
  const KeyMassSweep& sweep_;
  P products_;
  int64_t panels_;
  PrefetchList nothing_;
  PacedPrefetch idle_;  ///< The microkernel needs one, and this kernel prefetches nothing through it.
};

template <Products P>
void key_mass(const Task& task, const KeyMassSweep& sweep) {
  KeyMass<P>(task, sweep).run();
}

FOURSTROKE_ISA_END
