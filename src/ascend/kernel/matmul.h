// Matrices from GM into L1, and their product through L0 in pieces of K_BASE by N_BASE.
#pragma once

#include "ascend/kernel/handoff.h"

namespace fourstroke::ascend::kernel {

/// A matrix in L1 in the NZ layout: strips of 16 columns, one after the other, each `rows` high.
template <class T>
struct NzMatrix {
  LocalTensor<T> data;
  uint32_t rows, columns;  ///< Multiples of 16.

  __aicore__ LocalTensor<T> at(uint32_t row, uint32_t column) const { return data[column * rows + row * kFractal]; }
};

/// Fills rows [row, row + count) from rows that lie `stride` apart in GM. The copy pads `width` with zeros.
template <class T>
__aicore__ inline void load_rows(const NzMatrix<T>& target, uint32_t row, uint32_t count, const GlobalTensor<T>& source,
                                 uint64_t stride, uint32_t width) {
  constexpr uint64_t kMaxStride = 65535;
  const bool singly = stride > kMaxStride;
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

/// What L1 held before may be NaN, and a weight of zero would not cancel it.
template <class T>
__aicore__ inline void clear_rows_from(const NzMatrix<T>& matrix, uint32_t row) {
  if (row == matrix.rows) return;
  const AscendC::InitConstValueParams<uint16_t> zeros(matrix.columns / kFractal, matrix.rows - row, row, 0);
  AscendC::Fill(matrix.at(row, 0).template ReinterpretCast<uint16_t>(), zeros);
}

/// Moves `rows` x `columns` of a matrix, from (row, column) on, into L0. The target holds its 16 x 16 fractals either
/// strip by strip, as L1 does, or band by band.
enum class FractalOrder { strips, bands, bands_transposed };

template <class Arch, FractalOrder kOrder, class T>
__aicore__ inline void load_fractals(const LocalTensor<T>& target, const NzMatrix<T>& source, uint32_t row,
                                     uint32_t column, uint32_t rows, uint32_t columns) {
  constexpr bool kByStrips = kOrder == FractalOrder::strips;
  if constexpr (Arch::kLoadsWholeMatrices) {
    static_assert(kOrder != FractalOrder::bands, "this load changes the order only when it transposes");
    AscendC::LoadData2DParamsV2 params;
    params.mStep = rows / kFractal;
    params.kStep = columns / kFractal;
    params.srcStride = static_cast<int32_t>(source.rows / kFractal);
    params.dstStride = kByStrips ? params.mStep : params.kStep;
    params.ifTranspose = !kByStrips;
    AscendC::LoadData(target, source.at(row, column), params);
  } else {
    const uint32_t line_length = kByStrips ? rows : columns;
    AscendC::LoadData2DParams params;
    params.repeatTimes = line_length / kFractal;
    params.srcStride = kByStrips ? 1 : source.rows / kFractal;
    params.ifTranspose = kOrder == FractalOrder::bands_transposed;
    for (uint32_t line = 0; line < (kByStrips ? columns : rows); line += kFractal) {
      const auto first = kByStrips ? source.at(row, column + line) : source.at(row + line, column);
      AscendC::LoadData(target[line * line_length], first, params);
    }
  }
}

template <class Traits>
class Matmul {
  using Arch = typename Traits::Arch;
  using Element = typename Traits::Element;
  using Matrix = NzMatrix<Element>;
  /// L0A is NZ on the 950 and ZZ on the 910B.
  static constexpr FractalOrder kLeftOrder = Arch::kLoadsWholeMatrices ? FractalOrder::strips : FractalOrder::bands;

 public:
  __aicore__ explicit Matmul(const TilingData& tiling)
      : tiling_(tiling), operand_ring_(tiling.layout.left.slots), result_ring_(tiling.layout.results.slots) {}

  /// Sends left x right, or left x right^T, to the vector cores.
  template <bool kTransposeRight>
  __aicore__ void multiply(const Matrix& left, const Matrix& right, Sender<Traits>& sender) {
    const uint32_t width = kTransposeRight ? right.rows : right.columns;
    for (uint32_t column = 0; column < width; column += tiling_.n_base) {
      const uint32_t columns = least(tiling_.n_base, width - column);
      const auto result = local_slot<float, AscendC::TPosition::CO1>(tiling_.layout.results, result_ring_.claim());
      for (uint32_t inner = 0; inner < left.columns; inner += tiling_.k_base) {
        accumulate<kTransposeRight>(result, left, right, column, columns, inner);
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
  template <bool kTransposeRight>
  __aicore__ void accumulate(const LocalTensor<float>& result, const Matrix& left, const Matrix& right, uint32_t column,
                             uint32_t columns, uint32_t inner) {
    const uint32_t depth = least(tiling_.k_base, left.columns - inner);
    const uint32_t slot = operand_ring_.claim();
    const auto a = local_slot<Element, AscendC::TPosition::A2>(tiling_.layout.left, slot);
    const auto b = local_slot<Element, AscendC::TPosition::B2>(tiling_.layout.right, slot);
    load_fractals<Arch, kLeftOrder>(a, left, 0, inner, left.rows, depth);
    // L0B is ZN, the NZ layout of the transpose. So K goes in as it is, and V is turned on the way.
    if constexpr (kTransposeRight) {
      load_fractals<Arch, FractalOrder::strips>(b, right, column, inner, columns, depth);
    } else {
      load_fractals<Arch, FractalOrder::bands_transposed>(b, right, inner, column, depth, columns);
    }
    operand_ring_.hand_over();

    // The cube keeps successive products into one result in order only from ten fractals up.
    if (inner > 0 && (left.rows / kFractal) * (columns / kFractal) < 10) PipeBarrier<PIPE_M>();
    AscendC::MmadParams params;
    params.m = left.rows;
    params.n = columns;
    params.k = depth;
    params.cmatrixInitVal = inner == 0;
    AscendC::Mmad(result, a, b, params);
    operand_ring_.release();
  }

  const TilingData& tiling_;
  Ring<HardEvent::MTE1_M, HardEvent::M_MTE1> operand_ring_;
  Ring<HardEvent::M_FIX, HardEvent::FIX_M> result_ring_;
};

}  // namespace fourstroke::ascend::kernel
