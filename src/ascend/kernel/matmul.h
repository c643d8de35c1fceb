// Matrices from GM into L1, and their product through L0 in base blocks of K_BASE by N_BASE.
#pragma once

#include <type_traits>

#include "ascend/kernel/handoff.h"

namespace fourstroke::ascend::kernel {

/// A matrix in L1 in the NZ layout: strips of 32 bytes, one after the other, each `rows` high.
template <class T>
struct NzMatrix {
  static constexpr uint32_t kStrip = kBlockBytes / sizeof(T);

  LocalTensor<T> data;
  uint32_t rows, columns;

  __aicore__ LocalTensor<T> at(uint32_t row, uint32_t column) const { return data[column * rows + row * kStrip]; }
  /// Whole strips are a matrix of their own.
  __aicore__ NzMatrix part(uint32_t column, uint32_t width) const { return {at(0, column), rows, width}; }
};

/// One side of a product. MX scales are a matrix of pairs, with a row for each 64 steps of the sum.
template <class T>
struct Factor : NzMatrix<T> {
  NzMatrix<uint16_t> scales;
};

/// Fills rows [row, row + count) from rows that lie `stride` apart in GM. The copy pads `width` with zeros.
template <class T>
__aicore__ inline void load_rows(const NzMatrix<T>& target, uint32_t row, uint32_t count, const GlobalTensor<T>& source,
                                 uint64_t stride, uint32_t width) {
  constexpr uint64_t kMaxStride = 65535;
  const bool singly = stride == 0 || stride > kMaxStride;
  AscendC::Nd2NzParams params;
  params.ndNum = 1;
  params.nValue = singly ? 1 : count;
  params.dValue = width;
  params.srcDValue = singly ? width : stride;
  params.dstNzC0Stride = target.rows;
  params.dstNzNStride = 1;
  for (uint32_t done = 0; done < count; done += params.nValue) {
    AscendC::DataCopy(target.at(row + done, 0), source[done * stride], params);
  }
}

template <class T>
__aicore__ inline void clear_rows(const NzMatrix<T>& matrix, uint32_t row, uint32_t count) {
  if (count == 0) return;
  const AscendC::InitConstValueParams<uint16_t> zeros(matrix.columns / NzMatrix<T>::kStrip, count, matrix.rows - count,
                                                      0);
  AscendC::InitConstValue(matrix.at(row, 0).template ReinterpretCast<uint16_t>(), zeros);
}

/// Clears all but rows [first, end) of the loaded width. What L1 held before may be NaN, which no zero would cancel.
template <class T>
__aicore__ inline void clear_padding(const NzMatrix<T>& matrix, uint32_t first, uint32_t end, uint32_t width) {
  constexpr uint32_t kStrip = NzMatrix<T>::kStrip;
  const uint32_t columns = pad(width, kStrip);
  clear_rows(matrix.part(0, columns), 0, first);
  clear_rows(matrix.part(0, columns), end, matrix.rows - end);
  if (columns < matrix.columns) clear_rows(matrix.part(columns, matrix.columns - columns), 0, matrix.rows);
}

/// A fractal is 16 rows of 32 bytes. A strip is a column of fractals, and a band is a row of them.
enum class FractalOrder { strips, bands, bands_transposed };

/// Moves `rows` x `columns` of a matrix, from (row, column) on, into L0.
template <class Traits, FractalOrder kOrder, class T>
__aicore__ inline void load_fractals(const LocalTensor<T>& target, const Factor<T>& source, uint32_t row,
                                     uint32_t column, uint32_t rows, uint32_t columns) {
  constexpr bool kByStrips = kOrder == FractalOrder::strips;
  constexpr uint32_t kStrip = NzMatrix<T>::kStrip;
  if constexpr (Traits::Arch::kLoadsWholeMatrices) {
    static_assert(kOrder != FractalOrder::bands, "this load changes the order only when it transposes");
    const FractalLoad shape{rows / kFractal, columns / kStrip, source.rows / kFractal,
                            (kByStrips ? rows : columns) / kFractal, !kByStrips};
    if constexpr (Traits::kMx) {
      // The sum runs along the columns, or for V along the rows.
      const KeyRange pairs{(kByStrips ? column : row) / kMxPair, (kByStrips ? columns : rows) / kMxPair};
      Traits::Arch::load_with_scales(target, source.at(row, column), shape, source.scales.data,
                                     (kByStrips ? row : column) / kFractal, pairs, source.scales.rows);
    } else {
      Traits::Arch::load(target, source.at(row, column), shape);
    }
  } else if constexpr (kOrder == FractalOrder::bands_transposed && sizeof(T) == 1) {
    // A fractal of bytes is 16 x 32, so this load transposes two at a time, as a square.
    AscendC::LoadData2dTransposeParams params;
    params.repeatTimes = columns / kStrip;
    params.srcStride = source.rows / kStrip;
    params.dstGap = 1;
    for (uint32_t line = 0; line < rows; line += kStrip) {
      AscendC::LoadDataWithTranspose(target[line * columns], source.at(row + line, column), params);
    }
  } else {
    const uint32_t line_length = kByStrips ? rows : columns;
    AscendC::LoadData2DParams params;
    params.repeatTimes = line_length / (kByStrips ? kFractal : kStrip);
    params.srcStride = kByStrips ? 1 : source.rows / kFractal;
    params.ifTranspose = kOrder == FractalOrder::bands_transposed;
    for (uint32_t line = 0; line < (kByStrips ? columns : rows); line += kByStrips ? kStrip : kFractal) {
      const auto first = kByStrips ? source.at(row, column + line) : source.at(row + line, column);
      AscendC::LoadData(target[line * line_length], first, params);
    }
  }
}

template <class Traits>
class Matmul {
  using Arch = typename Traits::Arch;
  using Element = typename Traits::Element;
  using Matrix = Factor<Element>;
  using Sum = std::conditional_t<Traits::kIntegers, int32_t, float>;
  /// L0A holds its fractals strip by strip on the 950 (NZ), and band by band on the 910B (ZZ).
  static constexpr FractalOrder kLeftOrder = Arch::kLoadsWholeMatrices ? FractalOrder::strips : FractalOrder::bands;

 public:
  __aicore__ explicit Matmul(const TilingData& tiling)
      : tiling_(tiling), operand_ring_(tiling.layout.left.slots), result_ring_(tiling.layout.results.slots) {}

  /// Sends left x right, or left x right^T, to the vector cores.
  template <bool kTransposeRight>
  __aicore__ void multiply(const Matrix& left, const Matrix& right, Sender<Traits>& sender) {
    const uint32_t width = kTransposeRight ? right.rows : right.columns;
    const uint32_t base_width = even_base(width, tiling_.n_base, NzMatrix<Element>::kStrip);
    const uint32_t base_depth =
        even_base(left.columns, tiling_.k_base, Traits::kMx ? kMxPair : NzMatrix<Element>::kStrip);
    for (uint32_t column = 0; column < width; column += base_width) {
      const uint32_t columns = least(base_width, width - column);
      const auto result = local_slot<Sum, AscendC::TPosition::CO1>(tiling_.layout.results, result_ring_.claim());
      for (uint32_t inner = 0; inner < left.columns; inner += base_depth) {
        accumulate<kTransposeRight>(result, left, right, column, columns, inner,
                                    least(base_depth, left.columns - inner));
      }
      result_ring_.hand_over();
      sender.send(result, left.rows, column, columns, width);
      result_ring_.release();
    }
  }

  __aicore__ void drain() {
    operand_ring_.drain();
    result_ring_.drain();
  }

 private:
  /// Divides `length` into base blocks of about equal size, at most `most`. Each loads while the one before is
  /// multiplied, so after a short one the cube would wait for a long one to load.
  __aicore__ static uint32_t even_base(uint32_t length, uint32_t most, uint32_t step) {
    if (length <= most) return length;
    const uint32_t blocks = pad(length, most) / most;
    Scalar::work(6, 2);
    return pad(pad(length, blocks) / blocks, step);
  }

  template <bool kTransposeRight>
  __aicore__ void accumulate(const LocalTensor<Sum>& result, const Matrix& left, const Matrix& right, uint32_t column,
                             uint32_t columns, uint32_t inner, uint32_t depth) {
    const uint32_t slot = operand_ring_.claim();
    const auto a = local_slot<Element, AscendC::TPosition::A2>(tiling_.layout.left, slot);
    const auto b = local_slot<Element, AscendC::TPosition::B2>(tiling_.layout.right, slot);
    load_fractals<Traits, kLeftOrder>(a, left, 0, inner, left.rows, depth);
    // L0B holds the transpose of the right operand, strip by strip. For Q K^T that is K as it lies in L1, while V has
    // to be transposed on the way.
    if constexpr (kTransposeRight) {
      load_fractals<Traits, FractalOrder::strips>(b, right, column, inner, columns, depth);
    } else {
      load_fractals<Traits, FractalOrder::bands_transposed>(b, right, inner, column, depth, columns);
    }
    operand_ring_.hand_over();

    // Two Mmad calls that add to one result need a barrier between them, unless that result has ten fractals or more.
    if (inner > 0 && (left.rows / kFractal) * (columns / kFractal) < 10) PipeBarrier<PIPE_M>();
    AscendC::MmadParams params;
    params.m = left.rows;
    params.n = columns;
    params.k = depth;
    params.cmatrixInitVal = inner == 0;
    if constexpr (Traits::kMx) {
      Arch::multiply_with_scales(result, a, b, params);
    } else {
      AscendC::Mmad(result, a, b, params);
    }
    operand_ring_.release();
  }

  const TilingData& tiling_;
  Ring<HardEvent::MTE1_M, HardEvent::M_MTE1> operand_ring_;
  Ring<HardEvent::M_FIX, HardEvent::FIX_M> result_ring_;
};

}  // namespace fourstroke::ascend::kernel
