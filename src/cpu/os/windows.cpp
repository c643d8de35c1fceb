#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <bit>
#include <vector>

#include "core/error.h"
#include "cpu/os/os.h"

namespace fourstroke::cpu::os {
namespace {

/// That of the first core.
int64_t l2_bytes() {
  using Fact = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<Fact> facts(bytes / sizeof(Fact));
  if (GetLogicalProcessorInformation(facts.data(), &bytes) == 0) return 0;
  for (const Fact& fact : facts) {
    if (fact.Relationship == RelationCache && fact.Cache.Level == 2 && fact.Cache.Type != CacheInstruction) {
      return fact.Cache.Size;
    }
  }
  return 0;
}

}  // namespace

void complete(Hardware& cpu) {
  cpu.amx = false;
  cpu.l2_bytes = l2_bytes();
}

void acquire_amx() { fail("AMX needs Linux"); }

std::optional<int> allowed_cpus() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  // The mask is empty if the process has threads in several groups of 64 CPUs.
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) == 0 || allowed == 0) return std::nullopt;
  return std::popcount(allowed);
}

// Windows unloads a library under a lock that a thread needs in order to end, so waiting for one there would hang.
// The library stays loaded instead. At exit, Windows has already ended the other threads.
void before_unloading(void (*end_threads)()) {
  HMODULE library = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<LPCWSTR>(end_threads), &library);
}

}  // namespace fourstroke::cpu::os
