#include "ascend/driver/driver.h"

#include <acl/acl.h>

#include <string>

#include "ascend/driver/launch.h"

namespace fourstroke::ascend {
namespace {

const char* failure(const char* call, aclError status) {
  if (status == ACL_SUCCESS) return nullptr;
  thread_local std::string text;
  const char* detail = aclGetRecentErrMsg();
  text = std::string(call) + " failed with ACL error " + std::to_string(status);
  if (detail != nullptr && *detail != 0) text.append(": ").append(detail);
  return text.c_str();
}

int32_t current_device() {
  int32_t device = 0;
  return aclrtGetDevice(&device) == ACL_SUCCESS ? device : -1;
}

const char* describe(Part& part) {
  // A host program that has started ACL itself makes this fail, harmlessly: the count decides.
  [[maybe_unused]] static const aclError started = aclInit(nullptr);
  uint32_t devices = 0;
  if (aclrtGetDeviceCount(&devices) != ACL_SUCCESS || devices == 0) return "ACL finds no NPU";
  if (part.device < 0) part.device = current_device();
  if (part.device < 0) part.device = 0;
  if (static_cast<uint32_t>(part.device) >= devices) return "ACL finds no NPU of that number";
  int64_t cores = 0;
  const aclError status = aclrtGetDeviceInfo(part.device, ACL_DEV_ATTR_CUBE_CORE_NUM, &cores);
  const char* soc = aclrtGetSocName();
  part = {part.device, soc != nullptr ? soc : "", static_cast<uint32_t>(cores)};
  return failure("aclrtGetDeviceInfo", status);
}

const char* select(int32_t device, int32_t& previous) {
  previous = current_device();
  return previous == device ? nullptr : failure("aclrtSetDevice", aclrtSetDevice(device));
}

const char* allocate(uint64_t bytes, void*& address) {
  return failure("aclrtMalloc", aclrtMalloc(&address, bytes == 0 ? 1 : bytes, ACL_MEM_MALLOC_HUGE_FIRST));
}

void release(void* address) { aclrtFree(address); }

const char* copy(void* target, const void* source, uint64_t bytes, bool to_device) {
  const aclrtMemcpyKind kind = to_device ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST;
  return bytes == 0 ? nullptr : failure("aclrtMemcpy", aclrtMemcpy(target, bytes, source, bytes, kind));
}

/// A launch returns no status. The thread's last error tells, once an older one has been cleared by reading it.
const char* launch(const TilingData& tiling, const KernelArguments& arguments, void* stream) {
  aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  launch_kernels(tiling, arguments, stream);
  return failure("the launch", aclrtGetLastError(ACL_RT_THREAD_LEVEL));
}

const char* synchronize(void* stream) { return failure("aclrtSynchronizeStream", aclrtSynchronizeStream(stream)); }

constexpr Driver kDriver{kDriverVersion, FOURSTROKE_ASCEND_ARCH, describe, select, allocate, release, copy, launch,
                         synchronize};

}  // namespace
}  // namespace fourstroke::ascend

const fourstroke::ascend::Driver* fourstroke_ascend_driver() { return &fourstroke::ascend::kDriver; }
