// How a matrix of 16-bit numbers lies in shared memory: as the producer writes it, and as wgmma is told to read it.
#pragma once

#include <cstdint>

#include "cuda/ptx/thread.h"

namespace fourstroke::cuda::hopper {

/// It is cut into slabs of columns, which follow each other. A slab's rows are as long as the swizzle: 128 bytes, or 64
/// where those do not divide the width. It starts at a multiple of 1024 bytes.
template <int kMatrixRows, int kMatrixColumns>
struct Matrix {
  static constexpr int kRows = kMatrixRows, kColumns = kMatrixColumns, kBytes = 2 * kRows * kColumns;
  static constexpr int kSlabColumns = kColumns % 64 == 0 ? 64 : 32, kSlabs = kColumns / kSlabColumns;
  static constexpr int kRowBytes = 2 * kSlabColumns, kSlabBytes = kRows * kRowBytes;
  static_assert(kColumns % 32 == 0 && kSlabBytes % 1024 == 0);

  /// Where a vector of 16 bytes lies within a slab. Only cp.async needs this: the TMA and wgmma swizzle by themselves.
  static FOURSTROKE_DEVICE std::uint32_t vector_offset(std::uint32_t row, std::uint32_t vector) {
    return row * kRowBytes + (vector ^ row * kRowBytes / 128 % (kRowBytes / 16)) * 16;
  }

  /// The descriptor of columns 16 * step onwards of all rows, for a product that sums over columns: Q and K.
  static FOURSTROKE_DEVICE std::uint64_t columns_from(std::uint32_t matrix, int step) {
    return descriptor(matrix, 32 * step / kRowBytes * kSlabBytes + 32 * step % kRowBytes, 16);
  }

  /// That of rows 16 * step onwards of all columns, for a product that sums over rows: V.
  static FOURSTROKE_DEVICE std::uint64_t rows_from(std::uint32_t matrix, int step) {
    return descriptor(matrix, 16 * step * kRowBytes, kSlabBytes);
  }

 private:
  /// Its fields count 16 bytes. It takes only the low 18 bits of an address: the others name a block within a cluster,
  /// and would spill into the next field.
  static FOURSTROKE_DEVICE std::uint64_t descriptor(std::uint32_t matrix, std::uint32_t offset,
                                                    std::uint32_t leading_bytes) {
    constexpr std::uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
    constexpr std::uint64_t kHighHalf = kSwizzle << 62 | std::uint64_t{8 * kRowBytes / 16} << 32;
    return kHighHalf | ((matrix & 0x3FFFF) / 16 + (offset / 16 + (leading_bytes / 16 << 16)));
  }
};

}  // namespace fourstroke::cuda::hopper
