#include "cpu/os/linux.h"

#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "core/error.h"
#include "cpu/os/os.h"

namespace fourstroke::cpu::os {
namespace {

/// One of Linux's calls about registers that a process has to ask for. See its page "Using XSTATE features".
enum class StateCall : std::uint16_t { get_supported = 0x1021, request = 0x1023 };
constexpr std::uint64_t kTileData = 18;

template <class Argument>
bool call_linux([[maybe_unused]] StateCall call, [[maybe_unused]] Argument argument) {
#if defined(__x86_64__)
  return syscall(SYS_arch_prctl, static_cast<long>(call), argument) == 0;
#else
  errno = ENOSYS;
  return false;
#endif
}

/// glibc knows the caches of x86 even in a sandbox that hides sysfs. On Arm, and with musl, only sysfs does.
int64_t l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return cache_bytes_in("/sys/devices/system/cpu/cpu0/cache", 2);
}

}  // namespace

void complete(Hardware& cpu) {
  std::uint64_t states = 0;
  cpu.amx = cpu.amx && call_linux(StateCall::get_supported, &states) && (states >> kTileData & 1) != 0;
#ifdef HWCAP_ASIMDDP
  cpu.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
#ifdef HWCAP2_BF16
  cpu.neon_bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#endif
  cpu.l2_bytes = l2_bytes();
}

void acquire_amx() {
  [[maybe_unused]] static const bool granted = [] {
    if (call_linux(StateCall::request, kTileData)) return true;
    fail("Linux does not let this process use AMX (", std::strerror(errno), "), as happens if a signal stack is small");
  }();
}

std::optional<int> allowed_cpus() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::optional(CPU_COUNT(&allowed)) : std::nullopt;
}

// In a shared library, this also runs at dlclose().
void before_unloading(void (*end_threads)()) { std::atexit(end_threads); }

int64_t cache_bytes_in(const std::filesystem::path& folder, int level) {
  for (int index = 0;; ++index) {
    const std::filesystem::path cache = folder / ("index" + std::to_string(index));
    int own_level = 0;
    std::string type;
    if (!(std::ifstream(cache / "level") >> own_level) || !(std::ifstream(cache / "type") >> type)) return 0;
    if (own_level != level || type == "Instruction") continue;
    int64_t kibibytes = 0;
    std::ifstream(cache / "size") >> kibibytes;  // Linux writes it like "48K".
    return 1024 * kibibytes;
  }
}

}  // namespace fourstroke::cpu::os
