// What the backend needs from a machine. device.cpp gives it through the CUDA runtime; the tests have an emulated one.
#pragma once

#include "cuda/launchers.h"
#include "plan/cuda/plan.h"

namespace fourstroke::cuda {

class Devices {
 public:
  virtual ~Devices() = default;
  /// Why no kernel can run; empty if one can. Asking starts the driver, which a forked child then cannot use.
  [[nodiscard]] virtual std::string unavailable() const = 0;
  [[nodiscard]] virtual Chip chip(int device) const = 0;
  /// Queues the plan's kernels. If it needs a workspace and has none, that is allocated in the stream's order.
  virtual void run(int device, const Plan& plan, Launch launch) const = 0;
  virtual void merge(int device, const MergeParams& params, void* stream) const = 0;
  virtual void write_kv(int device, const WriteParams& params, void* stream) const = 0;
};

/// Those of this machine: none in a build without nvcc.
const Devices& real_devices();

}  // namespace fourstroke::cuda
