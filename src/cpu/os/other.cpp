// Any other system, of which nothing is known.
#include <cstdlib>

#include "core/error.h"
#include "cpu/os/os.h"

namespace fourstroke::cpu::os {

void complete(Hardware& cpu) { cpu.amx = false; }
void acquire_amx() { fail("AMX needs Linux"); }
std::optional<int> allowed_cpus() { return std::nullopt; }
void before_unloading(void (*end_threads)()) { std::atexit(end_threads); }

}  // namespace fourstroke::cpu::os
