// Takes the place of device.cpp and the kernels in a build without nvcc.
#include "cuda/device.h"

namespace fourstroke::cuda {
namespace {

class NoDevices final : public Devices {
 public:
  [[nodiscard]] std::string unavailable() const override {
    return "this build has no CUDA kernels; install again with nvcc 12 or later on PATH";
  }
  [[nodiscard]] Chip chip(int /*device*/) const override { refuse(); }
  void run(int /*device*/, const Plan& /*plan*/, Launch /*launch*/) const override { refuse(); }
  void merge(int /*device*/, const MergeParams& /*params*/, void* /*stream*/) const override { refuse(); }
  void write_kv(int /*device*/, const WriteParams& /*params*/, void* /*stream*/) const override { refuse(); }

 private:
  [[noreturn]] void refuse() const { fail("backend 'cuda' cannot run here: ", unavailable()); }
};

}  // namespace

const Devices& real_devices() {
  static const NoDevices devices;
  return devices;
}

}  // namespace fourstroke::cuda
