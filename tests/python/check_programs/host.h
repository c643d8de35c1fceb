// The host's side of the test programs: arrays on the device, and a comparison with values computed in double.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "acl/acl.h"

#define CHECK_ACL(call) \
  if ((call) != ACL_SUCCESS) std::printf("%s:%d: %s\n", __FILE__, __LINE__, aclGetRecentErrMsg()), std::exit(3)

struct Session {
  Session() {
    CHECK_ACL(aclInit(nullptr));
    CHECK_ACL(aclrtSetDevice(0));
    CHECK_ACL(aclrtCreateStream(&stream));
  }
  ~Session() {
    aclrtDestroyStream(stream);
    aclrtResetDevice(0);
    aclFinalize();
  }

  aclrtStream stream = nullptr;
};

/// The same size on the host and on the device.
template <class T>
struct Array {
  explicit Array(size_t length) : count(length), bytes(length * sizeof(T)) {
    CHECK_ACL(aclrtMallocHost(reinterpret_cast<void**>(&host), bytes));
    CHECK_ACL(aclrtMalloc(reinterpret_cast<void**>(&device), bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  }

  /// An input, with values from -1 to 1.
  Array(size_t length, unsigned seed) : Array(length) {
    for (size_t i = 0; i < count; ++i) host[i] = static_cast<T>(rand_r(&seed) / (RAND_MAX / 2.0) - 1);
    CHECK_ACL(aclrtMemcpy(device, bytes, host, bytes, ACL_MEMCPY_HOST_TO_DEVICE));
  }

  ~Array() {
    aclrtFree(device);
    aclrtFreeHost(host);
  }

  double operator[](size_t index) const { return static_cast<double>(host[index]); }

  /// The program's exit code.
  template <class Expected>
  int compare(double tolerance, Expected expected) {
    CHECK_ACL(aclrtMemcpy(host, bytes, device, bytes, ACL_MEMCPY_DEVICE_TO_HOST));
    for (size_t i = 0; i < count; ++i) {
      if (std::fabs((*this)[i] - expected(i)) <= tolerance) continue;
      std::printf("element %zu is %g, not %g\n", i, (*this)[i], static_cast<double>(expected(i)));
      return 1;
    }
    return 0;
  }

  size_t count, bytes;
  T* host = nullptr;
  uint8_t* device = nullptr;
};

/// Element `index` of A B, where B has `columns` columns.
template <class T>
double product(const Array<T>& a, const Array<T>& b, size_t columns, size_t index) {
  const size_t depth = b.count / columns;
  double sum = 0;
  for (size_t k = 0; k < depth; ++k) sum += a[index / columns * depth + k] * b[k * columns + index % columns];
  return sum;
}
