#include <sys/sysctl.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "cpu/os/os.h"

namespace fourstroke::cpu::os {
namespace {

/// 0 if the system has no such name. A value has 32 or 64 bits, and the narrow kind fills the low half.
int64_t number(const char* name) {
  int64_t value = 0;
  std::size_t bytes = sizeof value;
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

void complete(Hardware& cpu) {
  cpu.amx = false;
  cpu.neon_dot = number("hw.optional.arm.FEAT_DotProd") != 0;
  cpu.neon_bf16 = number("hw.optional.arm.FEAT_BF16") != 0;
  // Level 0 is the fastest kind of core. A cluster of them shares one L2.
  cpu.l2_bytes = number("hw.perflevel0.l2cachesize") / std::max<int64_t>(number("hw.perflevel0.cpusperl2"), 1);
}

void acquire_amx() { fail("AMX needs Linux"); }

std::optional<int> allowed_cpus() { return std::nullopt; }

// In a shared library, this also runs at dlclose().
void before_unloading(void (*end_threads)()) { std::atexit(end_threads); }

}  // namespace fourstroke::cpu::os
