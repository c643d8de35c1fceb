// The twin of src/cuda/ptx/mbarrier.h, after the PTX ISA's section on mbarrier.
#pragma once

#include "cuda/ptx/memory.h"

namespace fourstroke::cuda::ptx {

struct Mbarrier {
  int expected = 0, pending = 0, bytes = 0;
  std::uint32_t phase = 0;
  bool seen = true;      ///< Some thread has waited for the phase before, as one must before the next arrival.
  bool dropped = false;  ///< A planted fault: nobody waits.

  static Mbarrier& at(std::uint32_t address) {
    auto& barrier = emulator::state<Mbarrier>(static_cast<int>(address));
    if (barrier.expected == 0) emulator::fault("an mbarrier is used before it is initialized");
    return barrier;
  }

  void count(int arrivals, int more_bytes) {
    if (arrivals > 0 && !seen && !dropped) emulator::fault("an arrival at an mbarrier whose last phase nobody saw");
    pending -= arrivals;
    bytes += more_bytes;
    if (pending < 0 || bytes >= 1 << 20 || bytes <= -(1 << 20)) emulator::fault("an mbarrier's count is out of range");
    if (pending > 0 || bytes != 0) return;
    ++phase;
    pending = expected;
    seen = false;
  }
};

struct UnpublishedBarriers {
  bool any = false;
};

/// The faults that are planted here count barriers in the order of their initialization.
inline void mbarrier_init(std::uint32_t barrier, int arrivals) {
  if (arrivals < 1 || arrivals >= 1 << 20) emulator::fault("an mbarrier's count is out of range");
  emulator::claim(barrier, 8, 8);  // For good: no other instruction may touch it.
  emulator::state<UnpublishedBarriers>().any = true;
  emulator::state<Mbarrier>(static_cast<int>(barrier)) = {.expected = arrivals,
                                                          .pending = arrivals,
                                                          .phase = emulator::planted("wrong phase") ? 1U : 0U,
                                                          .dropped = emulator::planted("dropped mbarrier")};
}

inline void fence_proxy_async() {
  if (emulator::planted("dropped proxy fence")) return;
  emulator::state<UnpublishedBarriers>().any = false;
  CopyGroups& groups = CopyGroups::own();
  for (const std::uint32_t address : std::exchange(groups.waited_for, {})) groups.unfenced->at(address) = false;
}

/// In every other run, a thread that has handed a buffer on falls behind whoever takes it.
inline void mbarrier_arrive(std::uint32_t barrier) {
  Mbarrier::at(barrier).count(1, 0);
  if (emulator::settings().seed % 2 == 1) emulator::stall();
}

inline void mbarrier_arrive_expect_tx(std::uint32_t barrier, int bytes) {
  Mbarrier::at(barrier).count(1, emulator::planted("too few bytes") ? bytes / 2 : bytes);
}

/// A thread that sleeps through two phases waits for ever, as it would on a device.
inline void mbarrier_wait_parity(std::uint32_t barrier, std::uint32_t parity) {
  if (parity > 1) emulator::fault("a parity is neither 0 nor 1");
  Mbarrier& state = Mbarrier::at(barrier);
  emulator::wait_until("an mbarrier", [&state, parity] { return state.phase % 2 != parity || state.dropped; });
  state.seen = true;
}

}  // namespace fourstroke::cuda::ptx
