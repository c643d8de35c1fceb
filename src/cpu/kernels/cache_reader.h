// Presents K or V to the few-row kernel: lists of rows that a codec can read, and the scales that go with them.
#pragma once

#include "cpu/kernels/decode.h"
#include "cpu/kernels/group_products.h"
#include "cpu/kernels/softmax.h"
#include "cpu/key_walk.h"

FOURSTROKE_ISA_BEGIN

/// Rows are read in place if they are dense and made of whole units. Others are first copied as they are, padded with
/// zeros, so that strides never change a result's bits. Scales are applied where they cost least: one for a row to
/// its score or weight, one for a column of V to the block's sums. What fits neither is decoded to float32 first.
class CacheReader {
 public:
  CacheReader(const Input& tensor, Role role, std::byte* staging)
      : tensor_(tensor),
        always_decoded_(tensor.encoding.asymmetric || (tensor.encoding.column_scales && role == Role::k)),
        products_(always_decoded_ ? float_products() : products_for(tensor)),
        units_(ceil_div(tensor.width, products_.unit_values)),
        in_place_(tensor.rows_are_dense() && tensor.encoding.bytes(tensor.width) == units_ * products_.unit_bytes),
        staging_(staging) {}

  [[nodiscard]] bool even_odd() const { return products_.even_odd; }
  [[nodiscard]] int64_t padded_width() const { return units_ * products_.unit_values; }

  void locate(const KeyBlock& block) {
    block_ = &block;
    head_ = -1;
    block.locate(tensor_, 0, rows_);
    repeat_last(rows_);
    if (tensor_.scales.data == nullptr || always_decoded_) return;
    block.for_each_slot([&](int key, Slot slot) { scale_rows_[key] = tensor_.scales_of(slot, 0); });
    repeat_last(scale_rows_);
  }

  void score(int64_t head, int64_t rows, const float* queries, float* scores, PrefetchCursor& ahead) {
    select(head);
    current_->score[rows / 2](list_, queries, scores, ahead);
    apply_row_factors(rows, scores);
  }

  void weigh(int64_t head, int64_t rows, GroupWeights group, float* accumulators, PrefetchCursor& ahead) {
    select(head);
    apply_row_factors(rows, group.weights);
    current_->weigh[rows / 2](list_, group, accumulators, ahead);
  }

 private:
  static const GroupProducts& float_products() { return group_products(DType::float32); }

  static const GroupProducts& products_for(const Input& tensor) {
    if (tensor.encoding.format == Format::q8_0) return kGroupProducts<Q8Codec>;
    if (tensor.encoding.format == Format::q4_0) return kGroupProducts<Q4Codec>;
    if (tensor.column_shift != 0) return kGroupProducts<MxCodec>;
    if (tensor.dtype == DType::float8_e4m3) return kGroupProducts<E4m3Codec>;
    return tensor.dtype == DType::int8 ? kGroupProducts<Int8Codec> : group_products(tensor.dtype);
  }

  void select(int64_t head) {
    if (std::exchange(head_, head) == head) return;
    current_ = &products_;
    list_ = {rows_, head * tensor_.head_stride, block_->count, units_};
    if (always_decoded_ || (tensor_.encoding.column_scales && !gather_column_scales())) return decode_rows();
    if (!in_place_) copy_rows();
    list_.block_scales = {scale_rows_, head * tensor_.scales.head_stride, tensor_.scales.dim_stride};
  }

  /// False unless the block's keys share them, and they are finite: a NaN must not reach rows that see none of them.
  bool gather_column_scales() {
    const Heads& scales = tensor_.scales;
    if (std::count(scale_rows_, scale_rows_ + block_->count, scale_rows_[0]) != block_->count) return false;
    widen_numbers(scale_rows_[0] + head_ * scales.head_stride, scales.dtype, scales.dim_stride, tensor_.width,
                  columns_);
    std::fill(columns_ + tensor_.width, columns_ + padded_width(), 0.0F);
    if (!all_finite(columns_, padded_width())) return false;
    list_.column_scales = columns_;
    return true;
  }

  /// Multiplies each key's scores or weights by the codec's unit, and by the key's scale if it has just one.
  template <int Rows>
  void apply_row_factors(float* __restrict numbers) const {
    const int64_t count = block_->count;
    const int64_t offset = list_.block_scales.offset;
    const float unit = products_.unit;
    if (tensor_.column_shift != 0 || tensor_.encoding.column_scales) {
      for (int64_t n = 0; n < count * Rows; ++n) numbers[n] *= unit;
      return;
    }
    const auto apply = [&](DType dtype) {
      FOURSTROKE_PRAGMA(GCC unroll 4)
      for (int64_t key = 0; key < count; ++key) {
        const float factor = unit * static_cast<float>(read_float(scale_rows_[key] + offset, dtype));
        for (int row = 0; row < Rows; ++row) numbers[key * Rows + row] *= factor;
      }
    };
    tensor_.scales.dtype == DType::float32 ? apply(DType::float32) : apply(tensor_.scales.dtype);
  }

  void apply_row_factors(int64_t rows, float* numbers) const {
    if (tensor_.scales.data == nullptr || current_ == &float_products()) return;
    rows == 4   ? apply_row_factors<4>(numbers)
    : rows == 2 ? apply_row_factors<2>(numbers)
                : apply_row_factors<1>(numbers);
  }

  void copy_rows() {
    const int64_t size = size_of(tensor_.dtype);
    const int64_t elements = tensor_.encoding.elements(tensor_.width);
    const int64_t padded = units_ * products_.unit_bytes;
    std::fill_n(staging_, block_->count * padded, std::byte{0});
    for (int64_t key = 0; key < block_->count; ++key) {
      const std::byte* from = rows_[key] + list_.offset;
      std::byte* to = staging_ + key * padded;
      if (tensor_.rows_are_dense()) {
        std::copy_n(from, elements * size, to);
      } else {
        for (int64_t n = 0; n < elements; ++n) std::copy_n(from + n * tensor_.dim_stride, size, to + n * size);
      }
    }
    use_staging(padded);
  }

  void decode_rows() {
    const int64_t pitch = row_pitch(tensor_.width);
    block_->for_each_slot([&](int key, Slot slot) {
      float* to = reinterpret_cast<float*>(staging_) + key * pitch;
      decode_row(tensor_, slot, head_, to);
      std::fill(to + tensor_.width, to + padded_width(), 0.0F);
    });
    current_ = &float_products();
    use_staging(4 * pitch);
  }

  void use_staging(int64_t pitch) {
    for (int64_t key = 0; key < block_->count; ++key) staged_rows_[key] = staging_ + key * pitch;
    repeat_last(staged_rows_);
    list_.rows = staged_rows_;
    list_.offset = 0;
  }

  void repeat_last(const std::byte** rows) const {
    std::fill(rows + block_->count, rows + round_up(block_->count, kSums), rows[block_->count - 1]);
  }

  const Input& tensor_;
  bool always_decoded_;
  const GroupProducts& products_;
  int64_t units_;
  bool in_place_;
  std::byte* staging_;

  const KeyBlock* block_ = nullptr;
  const std::byte *rows_[kMaxBlockKv], *scale_rows_[kMaxBlockKv], *staged_rows_[kMaxBlockKv];

  // Of the head last selected.
  int64_t head_ = -1;
  const GroupProducts* current_ = nullptr;
  RowList list_{};
  float columns_[kMaxWidth];
};

FOURSTROKE_ISA_END
