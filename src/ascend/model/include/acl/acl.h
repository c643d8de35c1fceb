// Takes the place of ACL's header, so that a program's host code runs unchanged with the model as its one device.
//
// A launch runs at once, but counts as over only when the program has waited for its stream. Times are estimates.
#pragma once

#include <cstddef>

#include "ascend/model/api/launch.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

using aclError = int;
using aclrtStream = void*;
using aclrtEvent = void*;
using aclrtContext = void*;
using aclFloat16 = uint16_t;

inline constexpr aclError ACL_SUCCESS = 0, ACL_ERROR_NONE = 0, ACL_ERROR_INVALID_PARAM = 100000,
                          ACL_ERROR_REPEAT_INITIALIZE = 100002, ACL_ERROR_BAD_ALLOC = 200000,
                          ACL_ERROR_FAILURE = 500000;

enum aclrtMemcpyKind : uint8_t {
  ACL_MEMCPY_HOST_TO_HOST,
  ACL_MEMCPY_HOST_TO_DEVICE,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE,
  ACL_MEMCPY_DEFAULT
};
enum aclrtRunMode : uint8_t { ACL_DEVICE, ACL_HOST };
enum aclrtMemMallocPolicy : uint8_t { ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY, ACL_MEM_MALLOC_NORMAL_ONLY };
enum aclrtLastErrLevel : uint8_t { ACL_RT_THREAD_LEVEL };
enum aclrtDevAttr : uint8_t {
  ACL_DEV_ATTR_AICORE_CORE_NUM = 101,
  ACL_DEV_ATTR_CUBE_CORE_NUM = 102,
  ACL_DEV_ATTR_VECTOR_CORE_NUM = 201
};

#define FOURSTROKE_SITE fourstroke::ascend::model::Site site = fourstroke::ascend::model::Site()

aclError aclInit(const char* config);
aclError aclFinalize();
const char* aclGetRecentErrMsg();
aclError aclrtGetLastError(aclrtLastErrLevel level);

aclError aclrtGetDeviceCount(uint32_t* count);
aclError aclrtSetDevice(int32_t device);
aclError aclrtGetDevice(int32_t* device);
aclError aclrtResetDevice(int32_t device);
aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value);
const char* aclrtGetSocName();
aclError aclrtGetRunMode(aclrtRunMode* mode);
aclError aclrtCreateContext(aclrtContext* context, int32_t device);
aclError aclrtGetCurrentContext(aclrtContext* context);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtDestroyContext(aclrtContext context);

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy policy, FOURSTROKE_SITE);
aclError aclrtFree(void* address, FOURSTROKE_SITE);
aclError aclrtMallocHost(void** address, size_t bytes);
aclError aclrtFreeHost(void* address);
aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind kind,
                     FOURSTROKE_SITE);
aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream, FOURSTROKE_SITE);
aclError aclrtMemset(void* target, size_t room, int32_t value, size_t bytes, FOURSTROKE_SITE);
aclError aclrtMemsetAsync(void* target, size_t room, int32_t value, size_t bytes, aclrtStream stream, FOURSTROKE_SITE);

aclError aclrtCreateStream(aclrtStream* stream);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t milliseconds);
aclError aclrtSynchronizeDevice();
aclError aclrtCreateEvent(aclrtEvent* event);
aclError aclrtDestroyEvent(aclrtEvent event);
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
aclError aclrtSynchronizeEvent(aclrtEvent event);
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end);

#undef FOURSTROKE_SITE

float aclFloat16ToFloat(aclFloat16 bits);
aclFloat16 aclFloatToFloat16(float value);

// NOLINTEND(readability-identifier-naming)
