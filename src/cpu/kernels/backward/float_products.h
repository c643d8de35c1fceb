// The five products of the backward pass in float32.
#pragma once

#include "cpu/kernels/backward/products.h"
#include "cpu/kernels/prefill/float_products.h"

FOURSTROKE_ISA_BEGIN

/// sums[key] += the sum over rows of weights[key][row] * columns[row].
struct KeySumProduct {
  Matrix weights;
  const float* columns;
  float* sums;

  template <int Keys>
  FOURSTROKE_INLINE void register_tile(int64_t first) const {
    float* target = sums + first * kPanelRows;
    prefetch_bytes(reinterpret_cast<const std::byte*>(target), Keys * kPanelRows * 4);
    Vec products[Keys][2];
    multiply_register_tile<fma>(weights.from_row(first).data, weights.stride, 1, columns, weights.width, products);
    FOURSTROKE_UNROLL
    for (int64_t n = 0; n < int64_t{2} * Keys; ++n)
      store(target + n * kLanes, load(target + n * kLanes) + products[n / 2][n % 2]);
  }
};

class FloatBackwardProducts {
 public:
  static constexpr int64_t kRowsInAWord = 1;
  static constexpr bool kScalesQueries = true;

  FloatBackwardProducts(const BackwardTask& /*pass*/, const Task& task) : forward_(task) {}

  static void pack_rows(Matrix rows, float* panel, float* strips, int64_t strip_stride) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      for (int64_t d = 0; d < round_up(rows.width, kPanelRows); d += kLanes) {
        store(strips + d / kPanelRows * strip_stride + row * kPanelRows + d % kPanelRows,
              load(rows.from_row(row).data + d));
      }
    }
    rows_to_panel(rows, panel);
  }

  void load_block(const KeyBlock& block) { forward_.load_block(block); }

  void score(Range live, const float* queries, float* scores, PacedPrefetch& ahead) const {
    forward_.score(live, queries, scores, ahead);
  }

  void differentiate_weights(Range live, const float* d_out, float* gradients, PacedPrefetch& ahead) const {
    multiply_keys(forward_.values().from_row(live.begin), live.size(), d_out, gradients, ahead);
  }

  void add_to_queries(TileKeys keys, const PanelWeights& tile, float* dq, PacedPrefetch& ahead) const {
    const ValueProduct product{forward_.keys().from_row(keys.live.begin), keys.live.size(), tile.weights, tile.rescale,
                               dq};
    const bool skip_hidden = !keys.edge.empty() && !rows_are_finite(forward_.keys(), keys.edge);
    skip_hidden ? multiply_visible_values(product, tile.scores) : multiply_values(product, ahead);
  }

  FOURSTROKE_INLINE static void store_weights(float* to, const Vec (&weights)[2]) {
    store(to, weights[0]);
    store(to + kLanes, weights[1]);
  }

  static void arrange_weights(float* /*weights*/, int64_t /*keys*/, int64_t /*stride*/) {}

  static void add_to_keys(Matrix weights, int64_t keys, const float* strip, float* sums, PacedPrefetch& ahead) {
    in_register_tiles({0, keys}, KeySumProduct{weights, strip, sums}, ahead);
  }

 private:
  static bool rows_are_finite(Matrix matrix, Range rows) {
    Bits non_finite{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* values = matrix.from_row(row).data;
      int64_t d = 0;
      for (; d + kLanes <= matrix.width; d += kLanes) non_finite |= Bits(~(abs(load(values + d)) < kInfinity));
      for (; d < matrix.width; ++d) non_finite[0] |= is_finite(values[d]) ? 0 : 1;
    }
    return !any_lane(Ints(non_finite));
  }

  FloatProducts forward_;
};

FOURSTROKE_ISA_END
