// The device and a stream on it, for as long as a program runs.
#pragma once

#include <acl/acl.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace fourstroke::ascend {

inline void check(aclError status, const char* call) {
  if (status == ACL_SUCCESS) return;
  const char* detail = aclGetRecentErrMsg();
  throw std::runtime_error(std::string(call) + " failed with ACL error " + std::to_string(status) + ". " +
                           (detail != nullptr ? detail : ""));
}

class Npu {
 public:
  Npu() {
    check(aclInit(nullptr), "aclInit");
    check(aclrtSetDevice(0), "aclrtSetDevice");
    check(aclrtCreateStream(&stream), "aclrtCreateStream");
  }
  Npu(const Npu&) = delete;
  Npu& operator=(const Npu&) = delete;

  ~Npu() {
    for (void* allocation : allocations_) aclrtFree(allocation);
    aclrtDestroyStream(stream);
    aclrtResetDevice(0);
    aclFinalize();
  }

  uint8_t* allocate(size_t bytes) {
    void* address = nullptr;
    check(aclrtMalloc(&address, bytes == 0 ? 1 : bytes, ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
    return static_cast<uint8_t*>(allocations_.emplace_back(address));
  }

  template <class T>
  uint8_t* upload(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    uint8_t* address = allocate(bytes);
    if (bytes != 0) check(aclrtMemcpy(address, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE), "aclrtMemcpy");
    return address;
  }

  template <class T>
  static std::vector<T> download(const uint8_t* address, size_t count) {
    std::vector<T> values(count);
    const size_t bytes = count * sizeof(T);
    check(aclrtMemcpy(values.data(), bytes, address, bytes, ACL_MEMCPY_DEVICE_TO_HOST), "aclrtMemcpy");
    return values;
  }

  /// A launch returns no status, so a refused one would otherwise go unnoticed.
  void finish_launch() const {
    check(aclrtGetLastError(ACL_RT_THREAD_LEVEL), "the launch");
    check(aclrtSynchronizeStream(stream), "aclrtSynchronizeStream");
  }

  aclrtStream stream = nullptr;

 private:
  std::vector<void*> allocations_;
};

}  // namespace fourstroke::ascend
