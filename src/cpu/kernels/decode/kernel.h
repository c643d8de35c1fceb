// The decode kernel, for tasks with few rows. They would leave most lanes of a panel empty, so here the lanes run along
// head_dim. Rows are taken in bundles of up to 4, which share each load of K and V.
//
//               K or V in bshd
//            KV head 0   KV head 1   ...
//          +-----------+-----------+-----+  -+       -+
//   keys   |           |           |     |   | tile   |          a tile takes the four strokes while it is in L1
//     |    +-----------+-----------+-----+  -+        | block
//     v    |           |           |     |   | tile   |          a block's keys are located and classified together
//          +-----------+-----------+-----+  -+       -+
//             bundles     bundles
//
// With 4 rows, head_dim 128 and 16-bit K and V, a key is 512 bytes and 128 FMAs of 8 lanes, or 64 cycles. One core
// takes at least as long to get those bytes from memory, so memory is the bound, and arithmetic has to overlap it. K
// and V are therefore read once, in their own format, and prefetched one tile ahead. Where a token's KV heads lie side
// by side, a task takes several, so that its reads are sequential. bundle_products.h counts the loads and registers.
//
// As in Flash-Decoding, the planner splits long sequences over several tasks, and results.h merges them.
#pragma once

#include "cpu/coverage.h"
#include "cpu/kernels/bias.h"
#include "cpu/kernels/decode/reader.h"
#include "cpu/kernels/decode/softmax.h"
#include "cpu/kernels/mods.h"
#include "cpu/kernels/results.h"

FOURSTROKE_ISA_BEGIN

class Decode {
 public:
  Decode(const Task& task, Reader& keys, Reader& values)
      : task_(task),
        keys_(keys),
        values_(values),
        rows_(task.planned.kv_heads.size() * task.planned.rows.size()),
        scores_(task.buffer(&ScratchLayout::scores)),
        weights_(task.buffer(&ScratchLayout::weights)),
        accumulators_(task.buffer(&ScratchLayout::accumulators)),
        accumulator_floats_(rows_ * values.row_floats()),
        mods_(task) {}

  void run() {
    make_bundles();
    for (const Bundle& bundle : bundles_) pack_queries(bundle);
    sweep_keys(/*skip_hidden=*/false);
    // all_finite() says why a second sweep may be needed.
    if (met_edge_ && !all_finite(accumulators_, accumulator_floats_)) sweep_keys(/*skip_hidden=*/true);
    for (const Bundle& bundle : bundles_) finish(bundle);
  }

 private:
  /// A row's number among all those of the task: first come those of its first KV head.
  [[nodiscard]] int64_t index_of(int64_t kv_head, int64_t row) const {
    const PlannedTask& planned = task_.planned;
    return (kv_head - planned.kv_heads.begin) * planned.rows.size() + row - planned.rows.begin;
  }

  void make_bundles() {
    const PlannedTask& planned = task_.planned;
    Bundle* next = storage_;
    for (int64_t kv_head = planned.kv_heads.begin; kv_head < planned.kv_heads.end; ++kv_head) {
      for (int64_t row = planned.rows.begin; row < planned.rows.end; row += kBundleRows) {
        const int64_t index = index_of(kv_head, row);
        *next++ = {.kv_head = kv_head,
                   .first_row = row,
                   .rows = std::min<int64_t>(kBundleRows, planned.rows.end - row),
                   .queries = task_.buffer(&ScratchLayout::queries) + index * keys_.row_floats(),
                   .accumulators = accumulators_ + index * values_.row_floats(),
                   .scores = scores_ + index * kScoreStride,
                   .weights = weights_ + index * kScoreStride,
                   .rescale = rescale_ + index,
                   .row_sum = row_sum_ + index};
      }
    }
    bundles_ = {storage_, next};
  }

  void sweep_keys(bool skip_hidden) {
    std::fill_n(accumulators_, accumulator_floats_, 0.0F);
    std::fill_n(row_max_, rows_ + kLanes, -kInfinity);
    for (int64_t index = 0; index < rows_; ++index) row_sum_[index] = Vec{};
    KeyWalk walk(task_, tiles_per_block());
    const int64_t reported = keys_.reported_bytes() + values_.reported_bytes();
    TilePrefetch prefetch(task_, walk, task_.planned.kv_heads.size() * reported + rows_ * kReportedForAWeight);
    while (walk.advance()) attend_block(walk.block(), skip_hidden, prefetch);
  }

  /// Locating keys costs less for several tiles at once. But only a whole block can be skipped, so under a mask or
  /// indices it is one tile.
  [[nodiscard]] int64_t tiles_per_block() const {
    const Problem& problem = task_.problem;
    return problem.mask || problem.block_mask || problem.indices ? 1 : kMaxBlockKv / task_.planned.block_kv;
  }

  void attend_block(const KeyBlock& block, bool skip_hidden, TilePrefetch& prefetch) {
    keys_.locate(block);
    values_.locate(block);
    const auto [live, edge] = classify_tile(task_, task_.planned.kv_heads, task_.planned.rows, block);
    // Tiles lie where the plan put them, wherever the block begins, so the first may be short.
    const int64_t tile_keys = task_.planned.block_kv;
    const int64_t start = task_.problem.indices ? 0 : -task_.planned.place_in_tile(block.keys[0]);
    for (int64_t first = start; first < block.count; first += tile_keys) {
      const Range tile = intersect({first, first + tile_keys}, {0, block.count});
      if (tile.end == block.count) prefetch.move_to_next_block();
      const bool biased = !intersect(edge, tile).empty() || intersect(live, tile).size() < tile.size();
      attend(tile, block.keys_at(tile), biased, skip_hidden, prefetch.streams());
    }
  }

  /// The four strokes on one tile. Each stroke serves all rows before the next begins.
  void attend(Range tile, std::span<const int32_t> keys, bool biased, bool skip_hidden, PrefetchStreams& ahead) {
    const int64_t first_row = task_.planned.rows.begin;
    for (const Bundle& bundle : bundles_) {
      // C1: S = Q K^T
      if (bundle.first_row == first_row) keys_.select(tile, bundle.kv_head, ahead);
      keys_.score(bundle, ahead);
    }
    // V1: P = exp(S - max)
    softmax(keys, biased, ahead);
    for (const Bundle& bundle : bundles_) {
      // C2 and V2: O = O * rescale + P V
      if (bundle.first_row == first_row) values_.select(tile, bundle.kv_head, ahead);
      values_.accumulate(bundle, skip_hidden, ahead);
    }
  }

  void softmax(std::span<const int32_t> keys, bool biased, PrefetchStreams& ahead) {
    const int64_t count = std::ssize(keys);
    const int64_t padded = round_up(count, kKeyMultiple);
    const auto softcap = static_cast<float>(task_.problem.softcap);
    for (int64_t n = 0; softcap != 0 && n < rows_; ++n) apply_softcap(scores_ + n * kScoreStride, count, softcap);
    if (task_.tables().has_mods()) {
      apply_mods(keys, biased);
    } else if (biased) {
      apply_bias(keys, scores_);
    }
    // The keys that pad a tile are hidden keys like any other.
    for (int64_t n = 0; count < padded && n < rows_; ++n) {
      std::fill(scores_ + n * kScoreStride + count, scores_ + n * kScoreStride + padded, -kInfinity);
    }
    met_edge_ |= biased || count < padded;
    softmax_tile(scores_, rows_, padded, weights_, {row_max_, rescale_, row_sum_}, ahead);
    if (task_.plan.arithmetic == Arithmetic::mxfp8) {
      // The planner makes a tile the 32 keys that share one scale of P.
      for (int64_t n = 0; n < rows_; ++n) round_to_mxfp8<1, 1>(weights_ + n * kScoreStride, padded);
    }
    if (task_.problem.dropout) {
      for (const Bundle& bundle : bundles_) apply_dropout(bundle, keys);
    }
  }

  /// The bias is gathered where the weights will be, so that a ScoreMod can see it.
  [[gnu::noinline]] void apply_mods(std::span<const int32_t> keys, bool biased) {
    const bool masked = mods_.mask(keys, weights_);
    for (int64_t n = 0; biased && !masked && n < rows_; ++n)
      std::fill_n(weights_ + n * kScoreStride, keys.size(), 0.0F);
    if (biased) apply_bias(keys, weights_);
    mods_.modify(keys, biased || masked ? weights_ : nullptr, scores_);
    met_edge_ = true;
  }

  /// The heads of one query mostly have the same bias, which is then computed once.
  [[gnu::noinline]] void apply_bias(std::span<const int32_t> keys, float* tile) const {
    const PlannedTask& planned = task_.planned;
    const bool by_head = bias_differs_by_head(task_);
    float* bias = task_.buffer(&ScratchLayout::bias);
    int64_t filled_query = -1;
    for (int64_t number = planned.rows.begin; number < planned.rows.end; ++number) {
      Row row = task_.row(planned.kv_heads.begin, number);
      for (int64_t kv_head = planned.kv_heads.begin; kv_head < planned.kv_heads.end; ++kv_head) {
        if (std::exchange(filled_query, row.query) != row.query || by_head) fill_bias(task_, row, keys, bias);
        float* scores = tile + index_of(kv_head, number) * kScoreStride;
        for (int64_t key = 0; key < std::ssize(keys); key += kLanes) {
          store(scores + key, add_bias(load(scores + key), load(bias + key)));
        }
        row.head += task_.problem.group;
      }
    }
  }

  void apply_dropout(const Bundle& bundle, std::span<const int32_t> keys) const {
    const Dropout& dropout = task_.problem.dropout;
    const auto gain = static_cast<float>(dropout.gain());
    for (int64_t n = 0; n < bundle.rows; ++n) {
      const Row row = task_.row(bundle.kv_head, bundle.first_row + n);
      const DropoutStream stream = Dropout::stream(task_.tables().seed, task_.planned.sequence, row.head, row.query);
      for (int64_t key = 0; key < std::ssize(keys); ++key) {
        bundle.weights[n * kScoreStride + key] *= stream.draw(keys[key]) >= dropout.threshold() ? gain : 0;
      }
    }
  }

  void pack_queries(const Bundle& bundle) const {
    float* plain = task_.buffer(&ScratchLayout::staged_rows);
    for (int64_t n = 0; n < bundle.rows; ++n) {
      const Row row = task_.row(bundle.kv_head, bundle.first_row + n);
      dequantize_row(task_.operands.q, task_.slot(row), row.head, plain);
      keys_.pack_query(plain, bundle, n);
    }
  }

  void finish(const Bundle& bundle) const {
    float* plain = task_.buffer(&ScratchLayout::staged_rows);
    for (int64_t n = 0; n < bundle.rows; ++n) {
      const int64_t index = index_of(bundle.kv_head, bundle.first_row + n);
      const SoftmaxState state{row_max_[index], reduce_lanes<add>(row_sum_[index])[0]};
      if (state.empty()) {
        // A row without keys is all zeros, even where a column of V has a scale that is not finite.
        std::fill_n(plain, task_.problem.v_head_dim, 0.0F);
      } else {
        values_.unpack_output(bundle, n, plain);
      }
      finish_row(task_, bundle.kv_head, bundle.first_row + n, plain, state);
    }
  }

  const Task& task_;
  Reader &keys_, &values_;
  int64_t rows_;  ///< Of all its KV heads.
  float *scores_, *weights_, *accumulators_;
  int64_t accumulator_floats_;
  DecodeMods mods_;
  Bundle storage_[kMaxTaskRows / kBundleRows];
  std::span<Bundle> bundles_;
  float row_max_[kMaxTaskRows + kLanes], rescale_[kMaxTaskRows + kLanes];
  Vec row_sum_[kMaxTaskRows];
  bool met_edge_ = false;  ///< Whether any row may have met a key that it does not see.
};

FOURSTROKE_ISA_END
