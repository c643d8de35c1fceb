// How many cores a container may keep busy. More threads than that are throttled in turn, which is far slower.
#pragma once

#include <filesystem>
#include <optional>

namespace fourstroke::cpu {

/// The tightest limit on this process's control group and its ancestors, rounded up. `root` stands for "/".
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace fourstroke::cpu
