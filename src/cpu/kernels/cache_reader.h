// Presents K or V to the few-row kernel as lists of rows that a codec can read.
#pragma once

#include "cpu/kernels/group_products.h"
#include "cpu/key_walk.h"

FOURSTROKE_ISA_BEGIN

/// Rows are read in place if they are dense and made of whole chunks. Others are first copied, in their own type and
/// padded with zeros, so that strides never change a result's bits.
class CacheReader {
 public:
  CacheReader(const Heads& tensor, std::byte* staging)
      : tensor_(tensor),
        products_(group_products(tensor.dtype)),
        chunks_(ceil_div(tensor.width, kChunk)),
        staging_(tensor.rows_are_dense() && tensor.width % kChunk == 0 ? nullptr : staging) {}

  [[nodiscard]] const GroupProducts& products() const { return products_; }
  [[nodiscard]] int64_t chunks() const { return chunks_; }

  void locate(const KeyBlock& block) {
    count_ = block.count;
    staged_head_ = -1;
    block.locate(tensor_, 0, rows_);
    repeat_last(rows_);
  }

  RowList rows_of(int64_t head) {
    if (staging_ == nullptr) return {rows_, head * tensor_.head_stride, count_, chunks_};
    if (std::exchange(staged_head_, head) != head) stage(head);
    return {staged_rows_, 0, count_, chunks_};
  }

 private:
  void stage(int64_t head) {
    const int64_t size = size_of(tensor_.dtype);
    const int64_t padded = chunks_ * kChunk * size;
    std::fill_n(staging_, count_ * padded, std::byte{0});
    for (int64_t key = 0; key < count_; ++key) {
      const std::byte* from = rows_[key] + head * tensor_.head_stride;
      std::byte* to = staging_ + key * padded;
      staged_rows_[key] = to;
      if (tensor_.rows_are_dense()) {
        std::copy_n(from, tensor_.width * size, to);
      } else {
        for (int64_t d = 0; d < tensor_.width; ++d) std::copy_n(from + d * tensor_.dim_stride, size, to + d * size);
      }
    }
    repeat_last(staged_rows_);
  }

  void repeat_last(const std::byte** rows) const {
    std::fill(rows + count_, rows + round_up(count_, kSums), rows[count_ - 1]);
  }

  const Heads& tensor_;
  const GroupProducts& products_;
  int64_t chunks_;
  std::byte* staging_;
  int64_t count_ = 0, staged_head_ = -1;
  const std::byte* rows_[kMaxBlockKv];
  const std::byte* staged_rows_[kMaxBlockKv];
};

FOURSTROKE_ISA_END
