// A device as the host code needs it for arrays in host memory: an NPU, or the model.
#pragma once

#include "plan/ascend/planner.h"

namespace fourstroke::ascend {

/// Owns what it allocates.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual std::byte* upload(const char* name, std::vector<uint8_t> bytes) = 0;
  /// For a tensor whose values decide nothing but the result. A run that only estimates does not ask for them.
  virtual std::byte* upload_values(const char* name, uint64_t /*bytes*/,
                                   const std::function<std::vector<uint8_t>()>& values) {
    return upload(name, values());
  }
  virtual std::byte* allocate(const char* name, uint64_t bytes) = 0;
};

class Runtime : public Allocator {
 public:
  /// The kernels have ended before any of its memory is read or freed.
  virtual void launch(const KernelPlan& plan, const KernelArguments& arguments) = 0;
  virtual std::vector<uint8_t> download(const std::byte* allocation, uint64_t bytes) = 0;
};

}  // namespace fourstroke::ascend
