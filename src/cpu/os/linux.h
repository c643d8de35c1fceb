// Reads Linux's description of a CPU.
#pragma once

#include <cstdint>
#include <filesystem>

namespace fourstroke::cpu::os {

/// The size of the data cache at `level` in one CPU's `cache` folder of sysfs, or 0.
int64_t cache_bytes_in(const std::filesystem::path& folder, int level);

}  // namespace fourstroke::cpu::os
