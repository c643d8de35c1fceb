// Takes the place of the library's own devices in a second copy of the Python module. Tests reach it through ctypes.
#include <vector>

#include "emulated_devices.h"

extern "C" {

[[gnu::visibility("default")]] void* last_stream_and_workspace[2];

/// The memory lasts as long as the process.
[[gnu::visibility("default")]] void* allocate_on_device(std::size_t bytes) {
  static std::vector<std::shared_ptr<std::byte>> all;
  return all.emplace_back(fourstroke::cuda::emulator::allocate(bytes)).get();
}
}

namespace fourstroke::cuda {

const Devices& real_devices() {
  static const struct : test::EmulatedDevices {
    void run(int device, const Plan& plan, Launch launch) const override {
      last_stream_and_workspace[0] = launch.stream;
      last_stream_and_workspace[1] = launch.params.workspace;
      EmulatedDevices::run(device, plan, launch);
    }
    void merge(int device, const MergeParams& params, void* stream) const override {
      last_stream_and_workspace[0] = stream;
      EmulatedDevices::merge(device, params, stream);
    }
    void write_kv(int device, const WriteParams& params, void* stream) const override {
      last_stream_and_workspace[0] = stream;
      EmulatedDevices::write_kv(device, params, stream);
    }
  } devices;
  return devices;
}

}  // namespace fourstroke::cuda
