// Threads, barriers and exchanges within a warp.
//
// A function in this folder wraps one PTX instruction and has its name, so that the PTX ISA is its manual. Each header
// has a twin under tests/cuda/twins, which the emulator runs.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/build.h"

#define FOURSTROKE_DEVICE __device__ __forceinline__
#define FOURSTROKE_UNROLL _Pragma("unroll")
#define FOURSTROKE_KEEP_LOOP _Pragma("unroll 1")
/// Declares a kernel whose registers must leave room for `blocks` blocks on one SM.
#define FOURSTROKE_KERNEL(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define FOURSTROKE_GRID_CONSTANT const __grid_constant__

namespace fourstroke::cuda::ptx {

FOURSTROKE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FOURSTROKE_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FOURSTROKE_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

/// Read anew at each call. The compiler then cannot work out what follows from it once, and hold that in registers.
FOURSTROKE_DEVICE std::uint32_t laneid() {
  std::uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

FOURSTROKE_DEVICE void syncthreads() { __syncthreads(); }
FOURSTROKE_DEVICE void syncwarp() { __syncwarp(); }

/// The value of the lane whose index differs in the bits of `mask`. The whole warp takes part.
template <class T>
FOURSTROKE_DEVICE T shfl_bfly(T value, int mask) {
  return __shfl_xor_sync(0xFFFFFFFF, value, mask);
}

/// The value of the lane that has this place among the caller's kLanes neighbours. The whole warp takes part.
template <int kLanes, class T>
FOURSTROKE_DEVICE T shfl_idx(T value, int place) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(shfl_idx<kLanes>(reinterpret_cast<std::uintptr_t>(value), place));
  } else {
    return __shfl_sync(0xFFFFFFFF, value, place, kLanes);
  }
}

/// Bit n is the predicate of lane n. The whole warp takes part.
FOURSTROKE_DEVICE std::uint32_t vote_ballot(bool predicate) { return __ballot_sync(0xFFFFFFFF, predicate); }
FOURSTROKE_DEVICE bool vote_any(bool predicate) { return __any_sync(0xFFFFFFFF, predicate) != 0; }

/// The maximum over the warp. It lands in one of the warp's uniform registers, and so takes none of the thread's own.
FOURSTROKE_DEVICE int redux_max(int value) { return __reduce_max_sync(0xFFFFFFFF, value); }
/// The instruction takes only integers. Floats that are not negative have their bits in the order of their values.
FOURSTROKE_DEVICE float redux_max(float value) { return __int_as_float(redux_max(__float_as_int(value))); }

}  // namespace fourstroke::cuda::ptx
