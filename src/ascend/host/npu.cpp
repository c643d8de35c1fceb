#include "ascend/host/npu.h"

#include <acl/acl.h>

#include "ascend/host/runtime.h"

namespace fourstroke::ascend {
namespace {

void check(aclError status, const char* call) {
  if (status != ACL_SUCCESS) fail(call, " failed with ACL error ", status);
}

/// Why there is no NPU to use; empty if there is one.
std::string start_acl() {
  // A host program that has started ACL itself makes this fail, harmlessly: the count decides.
  aclInit(nullptr);
  uint32_t devices = 0;
  return aclrtGetDeviceCount(&devices) == ACL_SUCCESS && devices > 0 ? "" : "ACL finds no NPU";
}

class AclRuntime final : public Runtime {
 public:
  /// Uses the thread's device if it has one.
  AclRuntime() {
    if (int32_t device = 0; aclrtGetDevice(&device) != ACL_SUCCESS) check(aclrtSetDevice(0), "aclrtSetDevice");
    check(aclrtCreateStream(&stream_), "aclrtCreateStream");
  }
  AclRuntime(const AclRuntime&) = delete;
  AclRuntime& operator=(const AclRuntime&) = delete;

  ~AclRuntime() override {
    aclrtDestroyStream(stream_);
    for (void* allocation : allocations_) aclrtFree(allocation);
  }

  uint8_t* allocate(const char* /*name*/, uint64_t bytes) override {
    void* address = nullptr;
    check(aclrtMalloc(&address, std::max<uint64_t>(bytes, 1), ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
    allocations_.push_back(address);
    return static_cast<uint8_t*>(address);
  }

  uint8_t* upload(const char* name, std::vector<uint8_t> bytes) override {
    uint8_t* address = allocate(name, bytes.size());
    if (bytes.empty()) return address;
    check(aclrtMemcpy(address, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE), "aclrtMemcpy");
    return address;
  }

  void launch(const KernelPlan& plan, const DeviceTensors& tensors) override {
    const auto entry = plan.workload.dtype == DType::float16 ? launch_float16 : launch_bfloat16;
    entry(plan.tiling, tensors, stream_);
    check(aclrtSynchronizeStream(stream_), "aclrtSynchronizeStream");
  }

  std::vector<uint8_t> download(const uint8_t* allocation, uint64_t bytes) override {
    std::vector<uint8_t> copy(bytes);
    if (bytes == 0) return copy;
    check(aclrtMemcpy(copy.data(), bytes, allocation, bytes, ACL_MEMCPY_DEVICE_TO_HOST), "aclrtMemcpy");
    return copy;
  }

 private:
  aclrtStream stream_ = nullptr;
  std::vector<void*> allocations_;
};

Results run_on_npu(const KernelPlan& plan, const Problem& problem, const Operands& operands) {
  AclRuntime runtime;
  return execute(runtime, plan, problem, operands);
}

}  // namespace

Backend npu_backend() {
  return make_backend(
      {"ascend", "never run on an NPU by this project; the same source has run on a model", start_acl()},
      chip_of_target("ascend-" FOURSTROKE_ASCEND_CHIP), run_on_npu);
}

}  // namespace fourstroke::ascend
