// A tile whose rows are weighted and summed, as those of V are in C2. A pair is one column of two keys, so the tile is
// transposed: a row of the matrix holds one column of all keys.
#pragma once

#include <bitset>
#include <cmath>

#include "cpu/kernels/prefill/paired_rows.h"

FOURSTROKE_ISA_BEGIN

/// A quantized V is rounded after its scales are applied. On the weights, a key's scale would give all its columns the
/// same error, which for an attention sink would not average out. Scales that all keys share go onto the finished sums.
class ValueTile {
 public:
  /// `words` has room for a tile of float32 rows.
  ValueTile(const Task& task, const Input& tensor, float* words)
      : task_(task),
        rows_(tensor, shares_scales(task.problem, tensor) ? Numbers::codes : Numbers::values),
        head_(task.planned.kv_heads.begin),
        stride_(round_up(task.planned.block_kv, kPanelRows) / 2),
        words_(words) {}

  void pack(const KeyBlock& block) {
    // An instruction adds the products of 2 to 32 neighbouring keys before it rounds, so a result's bits depend on
    // which keys share an instruction. A window may let a task begin in the middle of a tile, at a key that depends on
    // how the rows were shared among tasks. So each key is stored at its place in the whole tile, with zeros before it.
    first_place_ = task_.problem.indices ? 0 : task_.planned.place_in_tile(block.keys[0]);
    block.for_each_slot([this](int key, Slot slot) { slots_[key] = slot; });
    const int64_t width = rows_.tensor().width;
    const int64_t words = round_up(width, kPanelRows) / 2;
    float* staged = task_.buffer(&ScratchLayout::staged_rows);
    non_finite_keys_.reset();
    for (int64_t place = round_down(first_place_, kPanelRows); place < first_place_ + block.count;
         place += kPanelRows) {
      const Range keys = Range{0, kPanelRows}.shifted(place - first_place_);
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        float* row = staged + (key - keys.begin) * words;
        if (key >= 0 && key < block.count) {
          rows_.read_key(slots_[key], head_, row);
        } else {
          std::fill_n(row, words, 0.0F);
        }
      }
      if (has_non_finite(staged, kPanelRows * words)) zero_non_finite(keys, staged, words);
      transpose_pairs(staged, words, words_ + place / 2);
    }
    arrange_matrix(words_, round_up(width, kMatrixRows), stride_);
    loaded_ = true;
  }

  /// accumulators[column][row] = accumulators * rescale + the sum of tile[key][column] * weights[key][row].
  void accumulate(Range live, const PanelWeights& tile, bool skip_hidden, float* accumulators,
                  PacedPrefetch& ahead) const {
    const Range places = live.shifted(first_place_);
    const Range padded{round_down(places.begin, kMatrixDepth), round_up(places.end, kMatrixDepth)};
    float* pairs = task_.buffer(&ScratchLayout::packed_weights);
    round_weights(tile.weights, places.size(), padded.shifted(-places.begin), pairs);
    multiply_pairs({words_ + padded.begin / 2, stride_, padded.size() / 2}, {0, rows_.tensor().width}, pairs, ahead,
                   RescaleAndAdd{accumulators, {tile.rescale[0], tile.rescale[1]}});
    if (non_finite_keys_.any()) add_non_finite(live, tile, skip_hidden, accumulators);
  }

  /// Applies the scales that all keys share. A sum of 0 stays 0, since the scale of keys that nobody sees may be NaN.
  void finish(float* accumulators) const {
    if (rows_.numbers() == Numbers::values || !loaded_) return;
    const Input& tensor = rows_.tensor();
    float scales[kMaxWidth];
    widen_numbers(tensor.scales_of(slots_[0], head_), tensor.scales.dtype, tensor.scales.dim_stride, tensor.width,
                  scales);
    for (int64_t n = 0; n < 2 * tensor.width; ++n) {
      const Vec sums = load(accumulators + n * kLanes);
      store(accumulators + n * kLanes, sums == 0 ? sums : sums * scales[n / 2]);
    }
  }

 private:
  static bool shares_scales(const Problem& problem, const Input& tensor) {
    const bool has_scales = tensor.encoding.format == Format::int8 || tensor.encoding.format == Format::fp8_e4m3;
    return has_scales && tensor.scales.token_stride == 0 && (!problem.block_table || tensor.scales.batch_stride == 0);
  }

  void transpose_pairs(const float* staged, int64_t words, float* to) const {
    for (int64_t column = 0; column < rows_.tensor().width; column += kLanes) {
      Vec pairs[kLanes];
      FOURSTROKE_UNROLL
      for (int64_t n = 0; n < kLanes; ++n) {
        const auto* even = reinterpret_cast<const std::byte*>(staged + 2 * n * words) + 2 * column;
        pairs[n] = Vec(Bits(load_uint16(even)) | Bits(load_uint16(even + 4 * words)) << 16);
      }
      transpose(pairs);
      FOURSTROKE_UNROLL
      for (int64_t n = 0; n < kLanes; ++n) store(to + (column + n) * stride_, pairs[n]);
    }
  }

  /// Rounds the weights of `keys` and pairs them. Keys outside 0 to `count` are padding, and get zeros.
  FOURSTROKE_INLINE static void round_weights(const float* weights, int64_t count, Range keys, float* pairs) {
    static constexpr float kZeros[kPanelRows] = {};
    for (int64_t first = keys.begin; first < keys.end; first += 4, pairs += 2 * kPanelRows) {
      const float* rows[4];
      FOURSTROKE_UNROLL
      for (int n = 0; n < 4; ++n)
        rows[n] = Range{0, count}.contains(first + n) ? weights + (first + n) * kPanelRows : kZeros;
      FOURSTROKE_UNROLL
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        Vec four[4];
        FOURSTROKE_UNROLL
        for (int n = 0; n < 4; ++n) four[n] = load(rows[n] + lane);
        store_words(pairs + lane, pair_lanes(four[0], four[1]), pair_lanes(four[2], four[3]));
      }
    }
  }

  // An infinity or NaN must not reach the rows that its key is hidden from, but an instruction multiplies it for all
  // rows, and 0 times it is NaN. So it is replaced by zero while the tile is packed, and added afterwards to the rows
  // that see it.

  static bool has_non_finite(const float* words, int64_t count) {
    Bits carries{};  // Adding 1 to an exponent carries into the sign bit only if the exponent is all ones.
    for (int64_t n = 0; n < count; n += kLanes) carries |= (load<Bits>(words + n) & 0x7F807F80) + 0x00800080;
    return any_lane(Ints(carries & 0x80008000));
  }

  static float number_at(const float* words, int64_t n) {
    return bfloat16_to_float(read<std::uint16_t>(reinterpret_cast<const std::byte*>(words) + 2 * n));
  }

  [[gnu::cold]] void zero_non_finite(Range keys, float* staged, int64_t words) {
    for (int64_t n = 0; n < keys.size() * 2 * words; ++n) {
      if (std::isfinite(number_at(staged, n))) continue;
      write(reinterpret_cast<std::byte*>(staged) + 2 * n, std::uint16_t{0});
      non_finite_keys_.set(keys.begin + n / (2 * words));
    }
  }

  [[gnu::cold]] void add_non_finite(Range live, const PanelWeights& tile, bool skip_hidden, float* accumulators) const {
    for (int64_t key = live.begin; key < live.end; ++key) {
      if (!non_finite_keys_[key]) continue;
      float row[kMaxWidth / 2];
      rows_.read(slots_[key], head_, row);
      for (int64_t column = 0; column < rows_.tensor().width; ++column) {
        const float value = number_at(row, column);
        for (int64_t lane = 0; !std::isfinite(value) && lane < kPanelRows; lane += kLanes) {
          const int64_t at = (key - live.begin) * kPanelRows + lane;
          float* to = accumulators + column * kPanelRows + lane;
          const Vec sums = load(to);
          const Ints hidden = skip_hidden ? tile.hidden(at) : Ints{};
          store(to, hidden != 0 ? sums : sums + load(tile.weights + at) * value);
        }
      }
    }
  }

  const Task& task_;
  PairedRows rows_;
  int64_t head_, stride_;
  float* words_;
  bool loaded_ = false;
  int64_t first_place_ = 0;  ///< Where the first key that was loaded stands in its whole tile.
  Slot slots_[kMaxBlockKv];
  std::bitset<kMaxBlockKv> non_finite_keys_;
};

FOURSTROKE_ISA_END
