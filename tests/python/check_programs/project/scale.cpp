// The kernels of a program in several files. One is launched here, and the others by main.cpp.
#include "kernel_operator.h"
#include "scale_tiling.h"

__aicore__ inline void Scale(GM_ADDR data, uint32_t length, float factor) {
  AscendC::GlobalTensor<float> values;
  values.SetGlobalBuffer((__gm__ float*)data);
  for (uint32_t i = 0; i < length; ++i) values.SetValue(i, values.GetValue(i) * factor);
}

extern "C" __global__ __aicore__ void twice(GM_ADDR data, uint32_t length) { Scale(data, length, 2); }
extern "C" __global__ __aicore__ void thrice(GM_ADDR data, uint32_t length) { Scale(data, length, 3); }

extern "C" __global__ __aicore__ void tiled(GM_ADDR data, ScaleTiling tiling, float factor, int divisor) {
  Scale(data, tiling.length, factor / divisor);
}

void twice_do(uint32_t blocks, void* stream, uint8_t* data, uint32_t length) {
  twice<<<blocks, nullptr, stream>>>(data, length);
}
