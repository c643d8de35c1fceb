// Asynchronous products on sm_90a. A warpgroup multiplies 64 x 16 by 16 x N, into float32.
//
// Warp w holds rows 16 w to 16 w + 15, each block of 8 columns and the operand A laid out as for mma.sync. Registers
// that a product uses are out of bounds from wgmma_fence() until a wgmma_wait_group() that covers it.
#pragma once

#include "cuda/ptx/thread.h"
#include "fourstroke/tensor.h"

namespace fourstroke::cuda::ptx {

/// Emits no instruction. The compiler takes a wgmma to be over once it is issued, and might move a use of its registers
/// to before the wait. It cannot move one across this.
template <int kBlocks>
FOURSTROKE_DEVICE void pin_registers(float (&registers)[kBlocks][4]) {
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4 * kBlocks; ++n) asm volatile("" : "+f"(registers[n / 4][n % 4])::"memory");
}
template <int kBlocks>
FOURSTROKE_DEVICE void pin_registers(std::uint32_t (&registers)[kBlocks][4]) {
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4 * kBlocks; ++n) asm volatile("" : "+r"(registers[n / 4][n % 4])::"memory");
}

/// Hands these registers to the products that follow.
template <class... Registers>
FOURSTROKE_DEVICE void wgmma_fence(Registers&... registers) {
  (pin_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FOURSTROKE_DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the kPending latest commits, and takes these registers back.
template <int kPending, class... Registers>
FOURSTROKE_DEVICE void wgmma_wait_group(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin_registers(registers), ...);
}

// An asm statement must spell out each register: those of N columns, as text and as operands.
// clang-format off
#define FOURSTROKE_LIST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22" \
  ", %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FOURSTROKE_LIST_80 FOURSTROKE_LIST_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FOURSTROKE_LIST_96 FOURSTROKE_LIST_80 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FOURSTROKE_LIST_128 FOURSTROKE_LIST_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FOURSTROKE_LIST_176 FOURSTROKE_LIST_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84" \
  ", %85, %86, %87"
#define FOURSTROKE_LIST_256 FOURSTROKE_LIST_176 \
  ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106" \
  ", %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
  ", %124, %125, %126, %127"
#define FOURSTROKE_BLOCK(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define FOURSTROKE_PAIR(n) FOURSTROKE_BLOCK(n), FOURSTROKE_BLOCK((n) + 1)
#define FOURSTROKE_EIGHT(n) FOURSTROKE_PAIR(n), FOURSTROKE_PAIR((n) + 2), FOURSTROKE_PAIR((n) + 4), FOURSTROKE_PAIR((n) + 6)
#define FOURSTROKE_D_64 FOURSTROKE_EIGHT(0)
#define FOURSTROKE_D_80 FOURSTROKE_D_64, FOURSTROKE_PAIR(8)
#define FOURSTROKE_D_96 FOURSTROKE_D_80, FOURSTROKE_PAIR(10)
#define FOURSTROKE_D_128 FOURSTROKE_D_64, FOURSTROKE_EIGHT(8)
#define FOURSTROKE_D_176 FOURSTROKE_D_128, FOURSTROKE_PAIR(16), FOURSTROKE_PAIR(18), FOURSTROKE_PAIR(20)
#define FOURSTROKE_D_256 FOURSTROKE_D_128, FOURSTROKE_EIGHT(16), FOURSTROKE_EIGHT(24)
#define FOURSTROKE_TYPED_WGMMA(N, types, rest, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." types " {" FOURSTROKE_LIST_##N "}, " rest \
               : FOURSTROKE_D_##N : __VA_ARGS__)
#define FOURSTROKE_WGMMA(N, ...) \
  if constexpr (8 * kBlocks == (N) && kType == DType::float16) FOURSTROKE_TYPED_WGMMA(N, "f16.f16", __VA_ARGS__); \
  if constexpr (8 * kBlocks == (N) && kType == DType::bfloat16) FOURSTROKE_TYPED_WGMMA(N, "bf16.bf16", __VA_ARGS__)
// clang-format on

/// d = a bᵀ, plus d if kAdd. "ss": both come from shared memory, as descriptors of matrices whose rows run along the
/// sum.
template <DType kType, bool kAdd, int kBlocks>
FOURSTROKE_DEVICE void wgmma_ss(float (&d)[kBlocks][4], std::uint64_t a, std::uint64_t b) {
  static_assert(kBlocks == 10 || kBlocks == 16 || kBlocks == 22);
  FOURSTROKE_WGMMA(80, "%40, %41, %42, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{kAdd}));
  FOURSTROKE_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{kAdd}));
  FOURSTROKE_WGMMA(176, "%88, %89, %90, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{kAdd}));
}

/// d += a b. "rs": a comes from registers, and b is the descriptor of a matrix whose columns run along the sum.
template <DType kType, int kBlocks>
FOURSTROKE_DEVICE void wgmma_rs(float (&d)[kBlocks][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  static_assert(kBlocks == 8 || kBlocks == 12 || kBlocks == 16 || kBlocks == 32);
  FOURSTROKE_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  FOURSTROKE_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  FOURSTROKE_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  FOURSTROKE_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                   "l"(b));
}

}  // namespace fourstroke::cuda::ptx
