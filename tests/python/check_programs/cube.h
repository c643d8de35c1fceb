// A matrix's way from rows in GM to the cube. The 910B and the 950 lay out L0A differently.
#pragma once

#include "kernel_operator.h"

using Halves = AscendC::LocalTensor<half>;

__aicore__ inline void CopyToL1(const Halves& dst, const AscendC::GlobalTensor<half>& src, uint16_t rows,
                                uint16_t columns, uint16_t pitch) {
  AscendC::DataCopy(dst, src, AscendC::Nd2NzParams(1, rows, columns, 0, pitch, AscendC::AlignUp(rows, 16), 1, 0));
}

/// Takes a matrix of so many fractals row by row, as L0A on the 910B holds A, and L0B the transposed fractals of B.
__aicore__ inline void LoadByRows(const Halves& dst, const Halves& src, int rows, int columns, bool transposes) {
  for (int row = 0; row < rows; ++row)
    AscendC::LoadData(dst[row * columns * 256], src[row * 256],
                      AscendC::LoadData2DParams(0, columns, rows, 0, 0, transposes, 0));
}

/// Keeps the order that it has in L1.
__aicore__ inline void LoadAsItIs(const Halves& dst, const Halves& src, int rows, int columns) {
  AscendC::LoadData2DParams params;
  params.repeatTimes = rows * columns;
  params.srcStride = 1;
  AscendC::LoadData(dst, src, params);
}

__aicore__ inline void LoadA(const Halves& dst, const Halves& src, int m, int k) {
#if __NPU_ARCH__ == 2201
  LoadByRows(dst, src, (m + 15) / 16, k / 16, false);
#else
  const uint16_t rows = (m + 15) / 16;
  AscendC::LoadData(dst, src, AscendC::LoadData2DParamsV2(0, 0, rows, k / 16, rows, rows, false, 0));
#endif
}

__aicore__ inline void LoadB(const Halves& dst, const Halves& src, int k, int n) {
  LoadByRows(dst, src, k / 16, n / 16, true);
}
