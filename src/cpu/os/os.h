// What only the operating system knows or can do. Each system has its own file in this folder.
#pragma once

#include <optional>

#include "cpu/hardware.h"

namespace fourstroke::cpu::os {

/// Adds the size of L2 and Arm's optional instructions, and takes AMX away unless the system offers it.
void complete(Hardware& cpu);

/// Asks for AMX's registers, and throws if the system refuses. Call it only when they are about to be used: from then
/// on, the whole process needs larger signal stacks. A forked child keeps the right.
void acquire_amx();

/// How many CPUs this thread may run on, if the system confines threads to some.
std::optional<int> allowed_cpus();

/// Sees to it that no thread is left inside the library's code when that goes away, as `end_threads` would.
void before_unloading(void (*end_threads)());

}  // namespace fourstroke::cpu::os
