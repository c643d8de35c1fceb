// Barriers in shared memory, which count both threads and the bytes of asynchronous copies.
#pragma once

#include "cuda/ptx/thread.h"

namespace fourstroke::cuda::ptx {

/// An mbarrier is 8 aligned bytes of shared memory. A phase ends once `arrivals` threads and all expected bytes are in.
FOURSTROKE_DEVICE void mbarrier_init(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Makes what this thread has written to shared memory, mbarriers too, visible to the TMA and to wgmma.
FOURSTROKE_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FOURSTROKE_DEVICE void mbarrier_arrive(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FOURSTROKE_DEVICE void mbarrier_arrive_expect_tx(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Repeats try_wait.parity while the current phase has this parity. Phases count from 0, so a new barrier lets parity
/// 1 through.
FOURSTROKE_DEVICE void mbarrier_wait_parity(std::uint32_t barrier, std::uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace fourstroke::cuda::ptx
