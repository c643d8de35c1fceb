#include "cpu/isa.h"

#include <cstdlib>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fourstroke::cpu {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace avx512_dot { void integer_rows(const Task& task); }
namespace neon_dot { void integer_rows(const Task& task); }
// clang-format on

namespace {

#if defined(__x86_64__)
// __builtin_cpu_supports also checks that the operating system saves the registers, but Clang's does not know F16C.
bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const Kernels* avx512_kernels() {
  static Kernels kernels = avx512::kKernels;
  if (__builtin_cpu_supports("avx512vnni")) kernels.integer_rows = avx512_dot::integer_rows;
  return &kernels;
}
#elif defined(__aarch64__)
const Kernels* neon_kernels() {
  static Kernels kernels = neon::kKernels;
#ifdef __linux__
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) kernels.integer_rows = neon_dot::integer_rows;
#endif
  return &kernels;
}
#endif

const Isa& choose_isa() {
  const char* variable = std::getenv("FOURSTROKE_ISA");
  const std::string_view forced = variable != nullptr ? variable : "";
  std::string supported;
  for (const Isa& isa : isas()) {
    if (!isa.supported) continue;
    if (forced.empty() || forced == isa.name) return isa;
    supported.append(supported.empty() ? "" : ", ").append(isa.name);
  }
  fail("FOURSTROKE_ISA is '", forced, "'; expected a path that this CPU can run: ", supported);
}

}  // namespace

std::span<const Isa> isas() {
  static const Isa table[] = {
#if defined(__x86_64__)
    {"avx512", "run only on a model of its instructions", avx512_kernels(), has_avx512()},
    {"avx2", "run on hardware", &avx2::kKernels, has_avx2()},
#elif defined(__aarch64__)
    {"neon", "run only on an emulator", neon_kernels(), true},
#endif
    {"portable", "run on hardware", &portable::kKernels, true},
  };
  return table;
}

const Isa& default_isa() {
  static const Isa& isa = choose_isa();
  return isa;
}

}  // namespace fourstroke::cpu
