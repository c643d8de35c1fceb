// The cache sizes that the library finds.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "core/error.h"
#include "cpu/hardware.h"
#include "cpu/os/linux.h"

namespace fourstroke::test {
namespace {

TEST(CpuHardware, CacheSizesInSysfsAreThoseOfTheDataCaches) {
  const auto folder = std::filesystem::path(testing::TempDir()) / concat("fourstroke-caches-", getpid());
  const char* caches[][3] = {{"1", "Instruction", "32K"}, {"1", "Data", "48K"}, {"2", "Unified", "2048K"}};
  for (int index = 0; index < 3; ++index) {
    const std::filesystem::path cache = folder / concat("index", index);
    std::filesystem::create_directories(cache);
    std::ofstream(cache / "level") << caches[index][0] << '\n';
    std::ofstream(cache / "type") << caches[index][1] << '\n';
    std::ofstream(cache / "size") << caches[index][2] << '\n';
  }
  EXPECT_EQ(cpu::os::cache_bytes_in(folder, 1), 48 << 10);
  EXPECT_EQ(cpu::os::cache_bytes_in(folder, 2), 2 << 20);
  EXPECT_EQ(cpu::os::cache_bytes_in(folder, 3), 0);
  std::filesystem::remove_all(folder);
  EXPECT_EQ(cpu::os::cache_bytes_in(folder, 1), 0);
}

TEST(CpuHardware, CacheSizesAreInBytes) {
  if (cpu::os::cache_bytes_in("/sys/devices/system/cpu/cpu0/cache", 2) == 0)
    GTEST_SKIP() << "this system hides its caches";
  const cpu::Hardware& cpu = cpu::hardware();
  EXPECT_GE(cpu.l2_bytes, 64 << 10);
  EXPECT_LE(cpu.l2_bytes, 64 << 20);
}

}  // namespace
}  // namespace fourstroke::test
