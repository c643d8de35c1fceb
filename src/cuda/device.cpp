#include "cuda/device.h"

#include <map>
#include <mutex>

#include "cuda/driver.h"
#include "cuda/queue.h"

namespace fourstroke::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check("cudaDeviceGetAttribute", cudaDeviceGetAttribute(&value, which, device));
  return value;
}

std::string no_driver_or_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {};
  static_cast<void>(cudaGetLastError());
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return concat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000);
}

void check_driver_and_device() {
  if (const std::string reason = no_driver_or_device(); !reason.empty())
    fail("backend 'cuda' cannot run here: ", reason);
}

Chip describe(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  const int sms = attribute(cudaDevAttrMultiProcessorCount, device);
  // Of one SM in one cycle. It matters only to estimates, so all the smaller chips share one figure.
  const int flops = minor != 0 || major >= 12 ? 1024 : major == 8 ? 2048 : 4096;
  const double transfers = 2e3 * attribute(cudaDevAttrMemoryClockRate, device);
  return {.name = concat("cuda:", device),
          .architecture = 10 * major + minor,
          .sms = sms,
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize, device),
          .flops = 1e3 * attribute(cudaDevAttrClockRate, device) * sms * flops,
          .bandwidth = transfers * attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8};
}

/// Runs `undo` whether or not `work` throws. Unlike a destructor, it may throw too.
template <class Work, class Undo>
void undo_after(const Work& work, const Undo& undo) {
  try {
    work();
  } catch (const Error&) {
    undo();
    throw;
  }
  undo();
}

/// Runs `work` in a context of that device, and leaves the thread in the context that it had, or in none.
template <class Work>
void on_device(int device, const Work& work) {
  CUcontext before = nullptr;
  check("cuCtxGetCurrent", driver().ctx_get_current(&before));
  int current = -1;
  if (before != nullptr) check("cudaGetDevice", cudaGetDevice(&current));
  // The caller's own context stays, even if it is not the primary one: the stream and the tensors may belong to it.
  if (current == device) return work();
  check("cudaSetDevice", cudaSetDevice(device));
  // To go back with cudaSetDevice would create a context on the thread's default device, which it may never use.
  undo_after(work, [&] { check("cuCtxSetCurrent", driver().ctx_set_current(before)); });
}

template <class Function>
void find_in_driver(const char* name, Function*& function) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  check("cudaGetDriverEntryPointByVersion", cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault));
#else
  check("cudaGetDriverEntryPoint", cudaGetDriverEntryPoint(name, &found, cudaEnableDefault));
#endif
  if (found == nullptr) fail("the CUDA driver has no ", name, "; expected version 12.0 or later");
  function = reinterpret_cast<Function*>(found);
}

void run_on_current_device(const Plan& plan, Launch& launch) {
  const auto queue = [&] { compiled::queue_kernels(plan, launch); };
  if (plan.workspace_bytes == 0 || launch.params.workspace != nullptr) return queue();
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  void* workspace = nullptr;
  check("cudaMallocAsync", cudaMallocAsync(&workspace, plan.workspace_bytes, stream));
  launch.params.workspace = static_cast<float*>(workspace);
  undo_after(queue, [&] { check("cudaFreeAsync", cudaFreeAsync(workspace, stream)); });
}

class RealDevices final : public Devices {
 public:
  [[nodiscard]] std::string unavailable() const override {
    if (std::string reason = no_driver_or_device(); !reason.empty()) return reason;
    int count = 0;
    check("cudaGetDeviceCount", cudaGetDeviceCount(&count));
    for (int device = 0; device < count; ++device) {
      if (chip(device).architecture >= 80) return {};
    }
    return "no device is sm_80 or later";
  }

  /// Kept, since the driver takes milliseconds to tell its clock rates.
  [[nodiscard]] Chip chip(int device) const override {
    const std::lock_guard lock(mutex_);
    if (!chips_.contains(device)) {
      check_driver_and_device();
      chips_.emplace(device, describe(device));
    }
    return chips_.at(device);
  }

  void run(int device, const Plan& plan, Launch launch) const override {
    on_device(device, [&] { run_on_current_device(plan, launch); });
  }
  void merge(int device, const MergeParams& params, void* stream) const override {
    on_device(device, [&] { compiled::launch_merge_parts(params, stream); });
  }
  void write_kv(int device, const WriteParams& params, void* stream) const override {
    on_device(device, [&] { compiled::launch_write_tokens(params, stream); });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<int, Chip> chips_;
};

}  // namespace

void check(const char* call, cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or a host that shares this runtime would find the error again.
  fail(call, " failed with ", cudaGetErrorName(status), ": ", cudaGetErrorString(status));
}

void check(const char* call, CUresult status) {
  if (status != CUDA_SUCCESS) fail(call, " failed with CUDA driver error ", static_cast<int>(status));
}

const Driver& driver() {
  static const Driver found = [] {
    check_driver_and_device();
    Driver all{};
    check("cudaDriverGetVersion", cudaDriverGetVersion(&all.version));
    find_in_driver("cuCtxGetCurrent", all.ctx_get_current);
    find_in_driver("cuCtxSetCurrent", all.ctx_set_current);
    find_in_driver("cuTensorMapEncodeTiled", all.tensor_map_encode_tiled);
    return all;
  }();
  return found;
}

const Devices& real_devices() {
  static const RealDevices devices;
  return devices;
}

}  // namespace fourstroke::cuda
