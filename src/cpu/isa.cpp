#include "cpu/isa.h"

#include <cstdlib>
#include <string_view>

#include "cpu/hardware.h"
#include "cpu/os/os.h"
#include "cpu/tunings.h"

namespace fourstroke::cpu {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace avx2_dot { Kernels with_dot_products(Kernels kernels); }
namespace avx512_dot { Kernels with_dot_products(Kernels kernels); }
namespace neon_dot { Kernels with_dot_products(Kernels kernels); }
namespace avx512_bf16 { extern const Bfloat16Kernels kBfloat16Kernels; }
namespace amx { extern const Bfloat16Kernels kBfloat16Kernels; }
namespace neon_bf16 { extern const Bfloat16Kernels kBfloat16Kernels; }
// clang-format on

namespace {

constexpr const char* kOnHardware = "run on hardware";

#if defined(__x86_64__)
const Kernels* avx512_kernels() {
  static const Kernels kernels =
      hardware().avx512_vnni ? avx512_dot::with_dot_products(avx512::kKernels) : avx512::kKernels;
  return &kernels;
}

const Kernels* avx_vnni_kernels() {
  static const Kernels kernels = avx2_dot::with_dot_products(avx2::kKernels);
  return &kernels;
}
#elif defined(__aarch64__)
constexpr const char* kOnlyEmulated = "run only on an emulator";

const Kernels* neon_kernels() {
  static const Kernels kernels = hardware().neon_dot ? neon_dot::with_dot_products(neon::kKernels) : neon::kKernels;
  return &kernels;
}
#endif

const Isa& choose_isa() {
  const char* variable = std::getenv("FOURSTROKE_ISA");
  const std::string_view forced = variable != nullptr ? variable : "";
  std::string supported;
  for (const Isa& isa : isas()) {
    if (!isa.supported) continue;
    if (forced.empty() ? !isa.on_request : forced == isa.name) return isa;
    supported.append(supported.empty() ? "" : ", ").append(isa.name);
  }
  fail("FOURSTROKE_ISA is '", forced, "'; expected a path that this CPU can run: ", supported);
}

}  // namespace

std::span<const Isa> isas() {
  static const Isa table[] = {
#if defined(__x86_64__)
    {"amx", "run only on a model of its instructions", avx512_kernels(), hardware().amx, &amx::kBfloat16Kernels, true,
     os::acquire_amx},
    // Intel's cores are reported to do less with this instruction than with float32 FMAs; AMD's do twice as much.
    {"avx512_bf16", kOnHardware, avx512_kernels(), hardware().avx512_bf16, &avx512_bf16::kBfloat16Kernels,
     hardware().vendor != Vendor::amd},
    {.name = "avx512",
     .verified = kOnHardware,
     .kernels = avx512_kernels(),
     .supported = hardware().avx512,
     .tuning = avx512_tuning(hardware())},
    {"avx_vnni", "only compiled; it is avx2 with two other instructions", avx_vnni_kernels(), hardware().avx_vnni},
    {"avx2", kOnHardware, &avx2::kKernels, hardware().avx2},
#elif defined(__aarch64__)
    {"neon_bf16", kOnlyEmulated, neon_kernels(), hardware().neon_bf16, &neon_bf16::kBfloat16Kernels},
    {"neon", kOnlyEmulated, neon_kernels(), hardware().neon},
#endif
    {"portable", kOnHardware, &portable::kKernels, true},
  };
  return table;
}

const Isa& default_isa() {
  static const Isa& isa = choose_isa();
  return isa;
}

}  // namespace fourstroke::cpu
