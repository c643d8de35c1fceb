// The real host code and launchers against a mock of the CUDA runtime, which the linker puts in place of each call.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstring>

#include "core/error.h"
#include "cuda/params.h"
#include "fourstroke/fourstroke.h"

namespace fourstroke::test {
namespace {

constexpr int kHopperDevice = 2;

struct Mock {
  std::vector<std::string> calls;
  int failing = -1;  ///< The index of the call that fails.
  /// The thread's context. Device n has the primary context n + 1, and others at multiples of 10 from there.
  std::uintptr_t context = 0;
  std::vector<cudaStream_t> streams;
  std::vector<std::uintptr_t> contexts;          ///< Of each launch.
  std::function<void(const void*)> on_launch;    ///< Is given the kernel's argument.
  std::vector<std::vector<std::uint64_t>> maps;  ///< Of each tensor map: extents, strides and box.

  cudaError_t called(const char* name) {
    calls.emplace_back(name);
    return std::ssize(calls) - 1 == failing ? cudaErrorInvalidValue : cudaSuccess;
  }
  CUresult called_in_driver(const char* name) {
    return called(name) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  cudaError_t queued(const char* name, cudaStream_t stream) {
    streams.push_back(stream);
    return called(name);
  }
} mock;

/// Never dereferenced.
template <class T>
T* address(std::uintptr_t gibibytes) {
  return std::bit_cast<T*>(gibibytes << 30);
}

MutableTensor on_device_1(std::uintptr_t place, DType dtype, const std::vector<int64_t>& shape) {
  MutableTensor tensor(address<void>(place), dtype, shape);
  tensor.device = 1;
  return tensor;
}

CUresult encode(CUtensorMap* map, CUtensorMapDataType /*type*/, cuuint32_t rank, void* /*data*/,
                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill /*fill*/) {
  EXPECT_EQ(std::bit_cast<std::uintptr_t>(map) % 64, 0);
  EXPECT_EQ(swizzle, box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
  std::memset(map, 0xFF, sizeof *map);
  auto& numbers = mock.maps.emplace_back(extents, extents + rank);
  numbers.insert(numbers.end(), strides, strides + rank - 1);
  numbers.insert(numbers.end(), box, box + rank);
  return mock.called_in_driver("cuTensorMapEncodeTiled");
}

CUresult get_context(CUcontext* context) {
  *context = std::bit_cast<CUcontext>(mock.context);
  return mock.called_in_driver("cuCtxGetCurrent");
}

CUresult set_context(CUcontext context) {
  const CUresult status = mock.called_in_driver("cuCtxSetCurrent");
  if (status == CUDA_SUCCESS) mock.context = std::bit_cast<std::uintptr_t>(context);
  return status;
}

/// A decode step that is split, so it needs a workspace and the merge.
class CudaRuntime : public testing::Test {
 protected:
  void SetUp() override { mock = {}; }

  /// Keeps the argument of each launch from now on.
  void record_launches() {
    mock.on_launch = [this](const void* argument) { launched.push_back(*static_cast<const cuda::Params*>(argument)); };
  }

  Tensor q = on_device_1(1, DType::float16, {1, 1, 8, 128});
  Tensor k = on_device_1(2, DType::float16, {1, 8192, 2, 128});
  Options options{.kv_lens = on_device_1(3, DType::int32, {1})};
  Outputs outputs{.out = on_device_1(4, DType::float16, {1, 1, 8, 128}), .stream = address<void>(5)};
  std::vector<cuda::Params> launched;
};

using Calls = std::vector<std::string>;

TEST_F(CudaRuntime, ACallOnlyQueuesWorkOnTheCallersStream) {
  record_launches();
  attention(q, k, k, outputs, options);
  EXPECT_EQ(mock.calls, (Calls{"cuCtxGetCurrent", "cudaSetDevice", "cudaMallocAsync", "cudaFuncSetAttribute",
                               "cudaLaunchKernel", "cudaLaunchKernel", "cudaFreeAsync", "cuCtxSetCurrent"}));
  EXPECT_EQ(mock.streams, std::vector(4, address<CUstream_st>(5)));
  EXPECT_EQ(launched.at(0).kv_lens.data, address<std::byte>(3));
  EXPECT_EQ(launched.at(1).workspace, address<float>(6));
}

/// The thread has no context, or the primary or another one of device 0 or of the tensors' device.
TEST_F(CudaRuntime, ACallLeavesTheThreadsContextAndMakesNoOtherDeviceCurrent) {
  for (const auto& [before, during] : {std::pair{0, 2}, {1, 2}, {11, 2}, {2, 2}, {12, 12}}) {
    mock = {};
    mock.context = before;
    attention(q, k, k, outputs, options);
    EXPECT_EQ(mock.contexts, std::vector<std::uintptr_t>(2, during));
    EXPECT_EQ(mock.context, before);
    EXPECT_EQ(std::ranges::count(mock.calls, "cudaSetDevice"), before == during ? 0 : 1);
  }
}

TEST_F(CudaRuntime, APlanRunsInTheCallersWorkspace) {
  const Plan planned = plan(q, k, k, options);
  EXPECT_NE(planned.to_json().find("\"target\": \"cuda:1\""), std::string::npos);
  mock.context = 2;
  record_launches();
  planned.run(q, k, k, outputs, {address<std::byte>(7), planned.workspace_bytes()});
  EXPECT_EQ(mock.calls, (Calls{"cuCtxGetCurrent", "cudaGetDevice", "cudaFuncSetAttribute", "cudaLaunchKernel",
                               "cudaLaunchKernel"}));
  EXPECT_EQ(launched.at(0).workspace, address<float>(7));
}

TEST_F(CudaRuntime, MergeAndWriteKvEachQueueOneKernel) {
  const Tensor lse = on_device_1(3, DType::float32, {1, 8, 1});
  merge(std::array{q, q}, std::array{lse, lse}, outputs);
  write_kv(on_device_1(1, DType::float16, {3, 8, 128}), std::nullopt, outputs.out, std::nullopt,
           on_device_1(3, DType::int64, {3}), Layout::bshd, nullptr, outputs.stream);
  EXPECT_EQ(mock.streams, std::vector(2, address<CUstream_st>(5)));
  EXPECT_EQ(mock.contexts, std::vector<std::uintptr_t>(2, 2));
  EXPECT_EQ(mock.context, 0);
}

TEST_F(CudaRuntime, EachFailureIsReportedAndLeavesNothingBehind) {
  for (int failing = 0; failing < 8; ++failing) {
    mock = {};
    mock.failing = failing;
    try {
      attention(q, k, k, outputs, options);
      ADD_FAILURE() << "nothing checks " << mock.calls.at(failing);
    } catch (const Error& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with(mock.calls.at(failing) + " failed with")) << error.what();
    }
    EXPECT_EQ(std::count(mock.calls.begin(), mock.calls.end(), "cudaFreeAsync"), failing > 2 ? 1 : 0);
    EXPECT_EQ(mock.context, failing == 7 ? 2 : 0);
  }
}

TEST_F(CudaRuntime, TheHopperKernelGetsItsMapsFromTheDriverAndItsCounterOnTheStream) {
  q.device = k.device = outputs.out.device = kHopperDevice;
  const Plan planned = plan(q, k, k, {.backend = "cuda:hopper"});
  const auto run = [&](int failing) {
    mock = {};
    mock.context = kHopperDevice + 1;
    mock.failing = failing;
    planned.run(q, k, k, outputs, {address<std::byte>(7), planned.workspace_bytes()});
  };
  run(-1);
  EXPECT_EQ(mock.calls,
            (Calls{"cuCtxGetCurrent", "cudaGetDevice", "cuTensorMapEncodeTiled", "cuTensorMapEncodeTiled",
                   "cuTensorMapEncodeTiled", "cudaMemsetAsync", "cudaFuncSetAttribute", "cudaLaunchKernel"}));
  EXPECT_EQ(mock.streams, std::vector(2, address<CUstream_st>(5)));
  EXPECT_EQ(mock.maps.at(1), (std::vector<std::uint64_t>{128, 2, 8192, 8192, 1, 256, 512, 512, 16, 64, 1, 176, 1, 1}));
  for (int failing = 0; failing < 8; ++failing) EXPECT_THROW(run(failing), Error) << failing;
}

/// The mock's driver is 13.0, and sets every bit of a map. Here K and V have 512 bytes a token.
TEST_F(CudaRuntime, Bit85IsClearedInTheMapsOfSmallTensorsOnly) {
  q.device = k.device = outputs.out.device = kHopperDevice;
  for (const int64_t keys : {255, 256}) {
    k.shape[1] = keys;
    std::array<CUtensorMap, 3> maps{};
    mock.on_launch = [&](const void* argument) { std::memcpy(maps.data(), argument, sizeof maps); };
    const Plan planned = plan(q, k, k, {.backend = "cuda:hopper"});
    planned.run(q, k, k, outputs, {address<std::byte>(7), planned.workspace_bytes()});
    EXPECT_EQ(~maps[0].opaque[1], 1U << 21);
    EXPECT_EQ(~maps[1].opaque[1], keys < 256 ? 1U << 21 : 0);
  }
}

TEST_F(CudaRuntime, AStrideOfZeroNeverReachesATensorMap) {
  q.device = k.device = outputs.out.device = kHopperDevice;
  k.strides[2] = 0;
  const Plan planned = plan(q, k, k, {.backend = "cuda:hopper"});
  planned.run(q, k, k, outputs, {address<std::byte>(7), planned.workspace_bytes()});
  EXPECT_EQ(mock.contexts.size(), 1);
  EXPECT_TRUE(mock.maps.empty());
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  *count = 3;
  return cudaSuccess;
}

/// An A100, or a like chip with sm_90.
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  static const std::map<cudaDeviceAttr, int> attributes{
      {cudaDevAttrComputeCapabilityMajor, 8}, {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, 108},  {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 164 << 10},
      {cudaDevAttrL2CacheSize, 40 << 20},     {cudaDevAttrClockRate, 1410000},
      {cudaDevAttrMemoryClockRate, 1593000},  {cudaDevAttrGlobalMemoryBusWidth, 5120}};
  *value = which == cudaDevAttrComputeCapabilityMajor && device == kHopperDevice ? 9 : attributes.at(which);
  return cudaSuccess;
}

cudaError_t __wrap_cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = mock.context == 0 ? 0 : static_cast<int>(mock.context % 10) - 1;
  return mock.called("cudaGetDevice");
}

cudaError_t __wrap_cudaSetDevice(int device) {
  const cudaError_t status = mock.called("cudaSetDevice");
  if (status == cudaSuccess) mock.context = device + 1;
  return status;
}

cudaError_t __wrap_cudaMallocAsync(void** memory, std::size_t /*bytes*/, cudaStream_t stream) {
  *memory = address<void>(6);
  return mock.queued("cudaMallocAsync", stream);
}

cudaError_t __wrap_cudaFreeAsync(void* memory, cudaStream_t stream) {
  EXPECT_EQ(memory, address<void>(6));
  return mock.queued("cudaFreeAsync", stream);
}

cudaError_t __wrap_cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  EXPECT_EQ(std::tuple(memory, value, bytes), std::tuple(address<void>(7), 0, sizeof(int)));
  return mock.queued("cudaMemsetAsync", stream);
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                                    unsigned long long /*flags*/,
                                                    cudaDriverEntryPointQueryResult* /*status*/) {
  const std::map<std::string, void*> functions{
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(decltype(&cuTensorMapEncodeTiled){encode})},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(decltype(&cuCtxGetCurrent){get_context})},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(decltype(&cuCtxSetCurrent){set_context})}};
  *function = functions.at(name);
  return cudaSuccess;
}

/// Before CUDA 12.5.
cudaError_t __wrap_cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                           cudaDriverEntryPointQueryResult* status) {
  return __wrap_cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}

cudaError_t __wrap_cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*which*/, int /*value*/) {
  return mock.called("cudaFuncSetAttribute");
}

cudaError_t __wrap_cudaLaunchKernel(const void* /*kernel*/, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                                    std::size_t /*shared_bytes*/, cudaStream_t stream) {
  mock.contexts.push_back(mock.context);
  if (mock.on_launch) mock.on_launch(arguments[0]);
  return mock.queued("cudaLaunchKernel", stream);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace fourstroke::test
