// The emulator in the place of the machine's GPUs.
#pragma once

#include "cuda/device.h"
#include "cuda/queue.h"
#include "emulator/emulator.h"

namespace fourstroke::test {

/// With all the bandwidth for so few SMs, no small call would be worth splitting.
inline cuda::Chip with_sms(cuda::Chip chip, int sms) {
  chip.bandwidth *= static_cast<double>(sms) / chip.sms;
  chip.sms = sms;
  return chip;
}

class EmulatedDevices : public cuda::Devices {
 public:
  [[nodiscard]] std::string unavailable() const override { return {}; }

  [[nodiscard]] cuda::Chip chip(int /*device*/) const override {
    cuda::Chip chip = with_sms(cuda::chips().front(), 3);
    chip.l2_bytes = 256 << 10;
    return chip;
  }

  void run(int /*device*/, const cuda::Plan& plan, cuda::Launch launch) const override {
    const auto own = cuda::emulator::allocate(plan.workspace_bytes);
    if (launch.params.workspace == nullptr) launch.params.workspace = reinterpret_cast<float*>(own.get());
    cuda::emulated::queue_kernels(plan, launch);
  }

  void merge(int /*device*/, const cuda::MergeParams& params, void* stream) const override {
    cuda::emulated::launch_merge_parts(params, stream);
  }

  void write_kv(int /*device*/, const cuda::WriteParams& params, void* stream) const override {
    cuda::emulated::launch_write_tokens(params, stream);
  }
};

}  // namespace fourstroke::test
