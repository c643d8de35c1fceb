// NEON on AArch64: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "core/numbers.h"
#include "cpu/simd/target.h"

FOURSTROKE_ISA_BEGIN

inline constexpr int kLanes = 4;
inline constexpr int kTileRows = 10;

using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

FOURSTROKE_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FOURSTROKE_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }

FOURSTROKE_INLINE Ints load_uint16(const std::byte* from) { return Ints(vmovl_u16(read<uint16x4_t>(from))); }
FOURSTROKE_INLINE void store_uint16(std::byte* to, Ints value) { write(to, vmovn_u32(uint32x4_t(value))); }

FOURSTROKE_INLINE Vec load_float16(const std::byte* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
FOURSTROKE_INLINE void store_float16(std::byte* to, Vec value) { write(to, vcvt_f16_f32(value)); }

FOURSTROKE_ISA_END
