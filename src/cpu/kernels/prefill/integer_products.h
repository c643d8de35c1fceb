// The prefill kernel's products on int8 codes. A 32-bit word holds several neighbours along the axis that is summed,
// and one dot-product instruction multiplies them all. So the float32 microkernel serves, with words for elements. The
// sums are exact, and the scales are applied to them afterwards.
//
//         matrix, one word broadcast      panel, one word in each lane     the sum is multiplied by
//   C1    K[key][d ... d + 3]         x   Q[row][d ... d + 3]              the scales of the key and of the row
//   C2    V[key ... key + 3][column]  x   P'[row][key ... key + 3]         the row's step
//
// V's scales differ along the summed axis, so they go into the weights: P' is P times them, rounded to 7 bits.
//
// A step has R + 2 loads and 2 R sums, as in microkernel.h. With VNNI or SDOT, one instruction adds four products to a
// sum. Without them, x86 takes two instructions for two products in C1, whose words then hold two 16-bit codes, and
// three for four in C2. Their intermediate results need registers, so R, which is kCodeRegisterRows, is 5 on AVX2, 10
// on AVX-512 and 8 on NEON.
#pragma once

#include "cpu/kernels/prefill/products.h"

FOURSTROKE_ISA_BEGIN

/// Copies one row of Q or K as C1 takes it, with `bias` added to each code, and pads it to whole words.
FOURSTROKE_INLINE void pack_codes(const Input& tensor, const std::byte* from, int bias, void* words) {
  auto* __restrict codes = static_cast<ScoreCode*>(words);
  const int64_t width = tensor.width;
  const auto pack = [&](int64_t stride) {
    for (int64_t d = 0; d < width; ++d)
      codes[d] = static_cast<ScoreCode>(static_cast<std::int8_t>(from[d * stride]) + bias);
  };
  tensor.dim_stride == 1 ? pack(1) : pack(tensor.dim_stride);
  for (int64_t d = width; d % (4 / sizeof(ScoreCode)) != 0; ++d) codes[d] = 0;
}

struct CodeScoreProduct {
  const int32_t* keys;
  int64_t stride, words;
  const float* key_scales;
  const int32_t* key_offsets;  ///< What kQueryBias adds to each key's sums, and has to be taken off.
  const float* queries;        ///< `words` rows of codes, then one of scales.
  float* scores;

  template <int Keys>
  FOURSTROKE_INLINE void register_tile(int64_t first) const {
    Ints sums[Keys][2];
    multiply_register_tile<dot_codes>(keys + first * stride, stride, 1, queries, words, sums);
    FOURSTROKE_UNROLL
    for (int n = 0; n < 2 * Keys; ++n) {
      const Ints sum = sums[n / 2][n % 2] - (kQueryBias != 0 ? key_offsets[first + n / 2] : 0);
      const Vec scale = load(queries + (2 * words + n % 2) * kLanes) * key_scales[first + n / 2];
      store(scores + (2 * first + n) * kLanes, to_float(sum) * scale);
    }
  }
};

struct CodeValueProduct {
  const int32_t* values;  ///< A word holds one column of four keys.
  int64_t stride, quads;
  const float* weights;
  const Vec *scale, *rescale;
  float* accumulators;

  template <int Columns>
  FOURSTROKE_INLINE void register_tile(int64_t first) const {
    Ints sums[Columns][2];
    multiply_register_tile<dot_weights>(values + first, 1, stride, weights, quads, sums);
    FOURSTROKE_UNROLL
    for (int n = 0; n < 2 * Columns; ++n) {
      rescale_and_add(accumulators + (2 * first + n) * kLanes, rescale[n % 2],
                      to_float(sums[n / 2][n % 2]) * scale[n % 2]);
    }
  }
};

class IntegerProducts {
 public:
  /// A hidden key's scale may be NaN, and must stay out of the weights. The scores tell which keys are hidden.
  static constexpr bool kNeedsScores = true;

  explicit IntegerProducts(const Task& task)
      : task_(task),
        head_(task.planned.kv_heads.begin),
        words_(ceil_div(task.problem.head_dim, 4 / sizeof(ScoreCode))),
        key_stride_(padded_stride(words_)),
        value_stride_(padded_stride(task.problem.v_head_dim)),
        keys_(task.buffer<int32_t>(&ScratchLayout::keys)),
        values_(task.buffer<int32_t>(&ScratchLayout::values)) {}

  void pack_queries(const PanelRows& rows, float* panel) const {
    const Input& q = task_.operands.q;
    float* staged = task_.buffer(&ScratchLayout::staged_rows);
    const int64_t stride = padded_stride(q.width);
    for (int64_t lane = 0; lane < kPanelRows; ++lane) {
      const Slot slot = task_.slot(rows[lane]);
      const double scale = read_float(q.scales_of(slot, rows[lane].head), q.scales.dtype);
      pack_codes(q, q.row(slot, rows[lane].head), kQueryBias, staged + lane * stride);
      staged[lane * stride + words_] = static_cast<float>(task_.problem.scale * scale);
    }
    rows_to_panel({staged, stride, words_ + 1}, panel);
  }

  void load_block(const KeyBlock& block) {
    load_keys(block);
    load_values(block);
  }

  [[gnu::noinline]] void score(Range live, const float* queries, float* scores, PacedPrefetch& ahead) const {
    const CodeScoreProduct product{keys_ + live.begin * key_stride_, key_stride_, words_, key_scales_ + live.begin,
                                   key_offsets_ + live.begin,        queries,     scores};
    in_register_tiles<kCodeRegisterRows>({0, live.size()}, product, ahead);
  }

  [[gnu::noinline]] void accumulate(const KeyBlock& /*block*/, Range live, const PanelWeights& tile,
                                    bool /*skip_hidden*/, float* accumulators, PacedPrefetch& ahead) const {
    const WeightScale halves[] = {fold_scales(live, tile, 0), fold_scales(live, tile, 1)};
    add_keys(live, tile, halves, /*negative=*/false, tile.rescale, accumulators, ahead);
    // Codes of weights have no sign, and V's code -128 has no negative. So keys with a negative scale are summed apart.
    const Vec keep[2] = {splat(1), splat(1)};
    if (any_negative_) add_keys(live, tile, halves, /*negative=*/true, keep, accumulators, ahead);
  }

  void finish(float* /*accumulators*/) const {}

 private:
  void load_keys(const KeyBlock& block) {
    const Input& k = task_.operands.k;
    block.for_each_slot([&](int key, Slot slot) {
      pack_codes(k, k.row(slot, head_), 0, keys_ + key * key_stride_);
      key_scales_[key] = static_cast<float>(read_float(k.scales_of(slot, head_), k.scales.dtype));
      if constexpr (kQueryBias != 0) {
        const auto* codes = reinterpret_cast<const ScoreCode*>(keys_ + key * key_stride_);
        int32_t sum = 0;
        for (int64_t d = 0; d < k.width; ++d) sum += codes[d];
        key_offsets_[key] = kQueryBias * sum;
      }
    });
  }

  void load_values(const KeyBlock& block) {
    const Input& v = task_.operands.v;
    const std::byte* rows[kMaxBlockKv];
    block.locate(v, head_, rows);
    std::fill(rows + block.count, rows + round_up(block.count, 4), rows[0]);
    const int64_t width = v.width;
    for (int64_t quad = 0; 4 * quad < block.count; ++quad) {
      auto* __restrict codes = reinterpret_cast<std::byte*>(values_ + quad * value_stride_);
      const std::byte* const from[] = {rows[4 * quad], rows[4 * quad + 1], rows[4 * quad + 2], rows[4 * quad + 3]};
      const auto interleave = [&](int64_t stride) {
        for (int64_t d = 0; d < width; ++d) {
          for (int n = 0; n < 4; ++n) codes[4 * d + n] = from[n][d * stride];
        }
      };
      v.dim_stride == 1 ? interleave(1) : interleave(v.dim_stride);
    }
    any_negative_ = false;
    block.for_each_slot([&](int key, Slot slot) {
      value_scales_[key] = static_cast<float>(read_float(v.scales_of(slot, head_), v.scales.dtype));
      any_negative_ |= value_scales_[key] < 0;
    });
  }

  /// How the rows of one vector turn their weights into codes: code = weight * lift * inverse, from 0 to 127, and
  /// weight = code * step. `lift` is a power of two that keeps `inverse` finite when all weights are tiny.
  struct WeightScale {
    Vec lift, inverse, step;
    Ints peaked;  ///< The rows in which one key holds more than an eighth of row_sum.
  };

  /// Multiplies the weights of half a panel by V's scales, and chooses each row's step. A NaN among a row's weights
  /// becomes its step, since no code could carry it.
  [[nodiscard]] WeightScale fold_scales(Range live, const PanelWeights& tile, int64_t half) const {
    Vec peak{};
    Vec largest{};
    Vec total{};
    for (int64_t n = 0, at = half * kLanes; n < live.size(); ++n, at += kPanelRows) {
      const Vec weight = load(tile.weights + at);
      const Vec scaled = tile.hidden(at) ? Vec{} : weight * std::abs(value_scales_[live.begin + n]);
      store(tile.weights + at, scaled);
      peak = max(peak, weight);
      largest = max(largest, scaled);
      total += scaled;
    }
    const Vec lift = largest < 0x1p-60F ? splat(0x1p60F) : splat(1);
    return {lift, largest > 0 ? 127 / (largest * lift) : Vec{}, total == total ? largest / 127 : total,
            8 * peak > tile.row_sum[half]};
  }

  /// C2 and V2 for the keys whose scale has this sign.
  void add_keys(Range live, const PanelWeights& tile, const WeightScale (&halves)[2], bool negative, const Vec* rescale,
                float* accumulators, PacedPrefetch& ahead) const {
    const Range quads{live.begin / 4, ceil_div(live.end, 4)};
    float* codes = task_.buffer(&ScratchLayout::packed_weights);
    Vec scale[2];
    CodeValueProduct product{
        values_ + quads.begin * value_stride_, value_stride_, quads.size(), codes, scale, rescale, accumulators};
    for (int64_t half = 0; half < 2; ++half) {
      const WeightScale& lanes = halves[half];
      round_weights(live, negative, tile.weights + half * kLanes, lanes.lift, lanes.inverse,
                    lanes.peaked != 0 ? splat(-0.5F) : Vec{}, codes + half * kLanes);
      scale[half] = negative ? -lanes.step : lanes.step;
    }
    in_register_tiles<kCodeRegisterRows>({0, task_.problem.v_head_dim}, product, ahead);

    // Next to one large weight, such as that of an attention sink, all others would round to 0. For such a row the
    // first product has rounded the weights down, and a second one adds what was left over, with seven more bits.
    if (!any_lane(halves[0].peaked | halves[1].peaked)) return;
    for (int64_t half = 0; half < 2; ++half) {
      round_weights(live, negative, tile.weights + half * kLanes, splat(1),
                    halves[half].peaked != 0 ? splat(127) : Vec{}, Vec{}, codes + half * kLanes);
      scale[half] /= 127;
    }
    const Vec keep[2] = {splat(1), splat(1)};
    product.rescale = keep;
    in_register_tiles<kCodeRegisterRows>({0, task_.problem.v_head_dim}, product, ahead);
  }

  /// Packs the codes of four keys into each word, and leaves in `weights` what rounding took off. A `nudge` of -0.5
  /// rounds down. Codes have seven bits so that AVX2 can add two products in 16 bits without saturating.
  void round_weights(Range live, bool negative, float* weights, Vec lift, Vec inverse, Vec nudge, float* codes) const {
    const Vec shifter = splat(0x1.8p23F);  // Adding it rounds to an integer, in the low byte.
    for (int64_t first = round_down(live.begin, 4); first < live.end; first += 4, codes += kPanelRows) {
      Bits word{};
      FOURSTROKE_UNROLL
      for (int n = 0; n < 4; ++n) {
        if (!live.contains(first + n) || (value_scales_[first + n] < 0) != negative) continue;
        float* weight = weights + (first + n - live.begin) * kPanelRows;
        const Vec steps = load(weight) * lift * inverse;
        const Vec shifted = steps + nudge + shifter;
        store(weight, steps - (shifted - shifter));
        word |= (Bits(shifted) & 0x7F) << 8 * n;
      }
      store(codes, Vec(word));
    }
  }

  const Task& task_;
  int64_t head_, words_, key_stride_, value_stride_;
  int32_t *keys_, *values_;
  float key_scales_[kMaxBlockKv], value_scales_[kMaxBlockKv];
  int32_t key_offsets_[kMaxBlockKv];
  bool any_negative_ = false;
};

FOURSTROKE_ISA_END
