// Floats in UB to MXFP8: P in V1, and the output.
#pragma once

#include "ascend/kernel/rows.h"

namespace fourstroke::ascend::kernel {

/// Where the scale of a row's block goes, and how many places there are.
struct ScaleOrder {
  uint32_t row_step, pair_step, count;

  __aicore__ uint32_t place(uint32_t block) const { return block / 2 * pair_step + block % 2; }
};

/// Rows that lie `width` apart, of which the first `columns` count.
struct MxRows {
  LocalTensor<float> values, magnitudes;
  uint32_t rows, width, columns;
};

/// Each 32 values get the least power of two that takes them all to 448 or less. Overwrites the values.
template <class Code>
__aicore__ inline void quantize_to_mx(const LocalTensor<Code>& codes, const LocalTensor<uint8_t>& scales,
                                      const MxRows& source, const ScaleOrder& order,
                                      const LocalTensor<float>& scratch) {
  const auto count = static_cast<int32_t>(order.count);
  const auto maxima = scratch, factors = scratch[order.count], blocks = scratch[2 * order.count];
  // A reduction writes a whole block, so each 32 values first get one in the place of their scale.
  if (order.count * kMxBlock > source.rows * source.columns)
    AscendC::Duplicate(blocks, 0.0F, elements(order.count, kBlockFloats));
  vector_barrier();
  for (uint32_t column = 0; column < source.columns; column += kMxBlock) {
    reduce_blocks<false>(blocks[order.place(column / kMxBlock) * kBlockFloats], source.magnitudes[column], source.rows,
                         static_cast<int32_t>(least(kMxBlock, source.columns - column)), source.width / kBlockFloats,
                         order.row_step);
  }
  vector_barrier();
  reduce_blocks<false>(maxima, blocks, order.count / kBlockFloats, kAllLanes);
  vector_barrier();

  // 448 is 1.75 * 2^8: take 8 off the exponent, and carry into it if the significand is above 1.75.
  constexpr int32_t kExponentStep = 1 << 23;
  const auto exponents = maxima.ReinterpretCast<int32_t>();
  const auto inverses = factors.ReinterpretCast<int32_t>();
  AscendC::Adds(exponents, exponents, 0x1FFFFF - 8 * kExponentStep, count);
  vector_barrier();
  AscendC::ShiftRight(exponents, exponents, 23, count);
  vector_barrier();
  AscendC::Maxs(exponents, exponents, 0, count);
  vector_barrier();
  AscendC::Cast(scales, exponents, AscendC::RoundMode::CAST_NONE, order.count);
  AscendC::Muls(inverses, exponents, -kExponentStep, count);
  vector_barrier();
  AscendC::Adds(inverses, inverses, 254 * kExponentStep, count);
  vector_barrier();
  spread(blocks, factors, order.count);
  vector_barrier();

  const uint8_t row_blocks = source.width / kBlockFloats;
  const AscendC::BinaryRepeatParams strides(1, 1, 0, row_blocks, row_blocks, order.row_step);
  for (uint32_t column = 0; column < source.columns; column += kMxBlock) {
    const auto values = source.values[column];
    AscendC::Mul(values, values, blocks[order.place(column / kMxBlock) * kBlockFloats], uint64_t{kMxBlock}, source.rows,
                 strides);
  }
  vector_barrier();
  AscendC::Cast(codes, source.values, AscendC::RoundMode::CAST_RINT, source.rows * source.width);
}

}  // namespace fourstroke::ascend::kernel
