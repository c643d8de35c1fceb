// Takes the place of CANN's header: what host code asks about the chip before it cuts up a problem.
#pragma once

#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace platform_ascendc {

enum class CoreMemType : uint8_t { L0_A, L0_B, L0_C, L1, L2, UB };

class PlatformAscendC {
 public:
  [[nodiscard]] uint32_t GetCoreNumAic() const;
  [[nodiscard]] uint32_t GetCoreNumAiv() const { return 2 * GetCoreNumAic(); }
  [[nodiscard]] uint32_t GetCoreNum() const { return GetCoreNumAiv(); }
  /// The model uses none of it, but a program cannot allocate 0 bytes.
  [[nodiscard]] uint32_t GetLibApiWorkSpaceSize() const { return 512; }
  void GetCoreMemSize(CoreMemType memory, uint64_t& bytes) const;
};

struct PlatformAscendCManager {
  /// The chip is the model's, whatever the name.
  static PlatformAscendC* GetInstance(const char* /*soc*/ = nullptr) {
    static PlatformAscendC platform;
    return &platform;
  }
};

}  // namespace platform_ascendc

// NOLINTEND(readability-identifier-naming)
