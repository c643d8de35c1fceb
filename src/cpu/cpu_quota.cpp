#include "cpu/cpu_quota.h"

#include <fstream>
#include <string>

#include "core/range.h"

namespace fourstroke::cpu {
namespace {

/// 0 for no limit, which version 2 of control groups writes as "max" and version 1 as -1.
int64_t cores_allowed(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : 0;
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "id:controllers:path"; version 2 lists no controllers.
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const auto mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      const auto cores = static_cast<int>(cores_allowed(mount / group));
      if (cores > 0) tightest = std::min(cores, tightest.value_or(cores));
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace fourstroke::cpu
