// What the CPU at hand can do, as the system reports it.
#pragma once

#include <cstdint>

namespace fourstroke::cpu {

enum class Vendor : std::uint8_t { other, amd, intel };

/// An instruction set counts only if the operating system lets programs use it too.
struct Hardware {
  Vendor vendor = Vendor::other;
  bool avx2 = false;      ///< With FMA and F16C.
  bool avx_vnni = false;  ///< With all of `avx2`.
  bool avx512 = false;    ///< F, BW, DQ and VL, with all of `avx2`.
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool amx = false;  ///< AMX-TILE and AMX-BF16, with `avx512`. See os::acquire_amx().
  bool neon = false;
  bool neon_dot = false;
  bool neon_bf16 = false;
  int64_t l2_bytes = 0;  ///< Of one core; 0 if the system does not say.
};

const Hardware& hardware();

}  // namespace fourstroke::cpu
