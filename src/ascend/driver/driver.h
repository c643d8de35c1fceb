// What the library asks of libfourstroke_ascend, the one part that is built with CANN. It is loaded when it is first
// needed, so the library itself runs without CANN. C++17: the vendor's compiler reads this.
#pragma once

#include "plan/ascend/arguments.h"
#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend {

/// Tells a driver that was built from other sources. Raise the first number when a meaning changes but no size does.
constexpr uint64_t kDriverVersion = 1 | sizeof(TilingData) << 16 | sizeof(KernelArguments) << 32;

struct Part {
  int32_t device = -1;  ///< Negative to ask for the thread's own, or else the first.
  const char* soc = "";
  uint32_t cores = 0;
};

/// Each function returns null, or why it has failed. That text lasts until the thread's next call.
struct Driver {
  uint64_t version;
  int32_t architecture;  ///< Of the kernels that it holds.
  const char* (*describe)(Part& part);
  /// Makes a device the thread's, and gives the one before, which is negative if there was none.
  const char* (*select)(int32_t device, int32_t& previous);
  const char* (*allocate)(uint64_t bytes, void*& address);
  void (*release)(void* address);
  const char* (*copy)(void* target, const void* source, uint64_t bytes, bool to_device);
  const char* (*launch)(const TilingData& tiling, const KernelArguments& arguments, void* stream);
  const char* (*synchronize)(void* stream);
};

}  // namespace fourstroke::ascend

extern "C" __attribute__((visibility("default"))) const fourstroke::ascend::Driver* fourstroke_ascend_driver();
