// Launches kernels of another file in the three usual ways. It has a `half` of its own, as host code may.
#include "../host.h"
#include "aclrtlaunch_tiled.h"
#include "scale_tiling.h"

struct half {};

void twice_do(uint32_t blocks, void* stream, uint8_t* data, uint32_t length);
extern "C" __global__ __aicore__ void thrice(__gm__ uint8_t* data, uint32_t length);

int main() {
  Session session;
  Array<float> x(8, 1), old(8, 1);
  ScaleTiling tiling{8};
  twice_do(1, session.stream, x.device, 8);
  thrice<<<1, nullptr, session.stream>>>(x.device, 8);
  CHECK_ACL(ACLRT_LAUNCH_KERNEL(tiled)(1, session.stream, static_cast<void*>(x.device), &tiling, FACTOR, 4));
  CHECK_ACL(aclrtSynchronizeStream(session.stream));
  return x.compare(1e-6, [&](size_t i) { return old[i] * 6 * FACTOR / 4; });
}
