// The device that the tests run on: the emulator, or GPU 0 if FOURSTROKE_TEST_DEVICE is "cuda".
#pragma once

#include "emulator/emulator.h"
#include "support/subject.h"

namespace fourstroke::test {

bool on_a_gpu();
bool has_hopper();
/// The backend "cuda" of that device. The emulator is an H100 with few SMs, so that small calls have several waves.
/// FOURSTROKE_TEST_SMS caps a GPU's SMs for the same reason: with all of them, no Hopper block would draw a second
/// task.
const Backend& cuda_backend();
/// One entry of the CUDA kernel table. On the emulator, successive runs take the three timings in turn.
Subject cuda_subject(const char* kernel);

/// Copies of tensors on the device, with the same strides and nothing around them. The host cannot touch them.
class DeviceCopies {
 public:
  /// Tensors that begin at the same address share one copy.
  [[nodiscard]] Operand copy_of(Operand operand);
  /// Brings back a tensor that was copied, once the device is idle.
  void copy_back(const MutableTensor& tensor) const;

 protected:
  template <class AnyTensor>
  void move_to_device(AnyTensor& tensor);
  /// For when the host's addresses may be used again.
  void forget_originals() { copies_.clear(); }

 private:
  std::map<const void*, void*> copies_;
  std::vector<std::shared_ptr<std::byte>> memory_;
};

/// All the tensors of one call.
class DeviceCall : public DeviceCopies {
 public:
  explicit DeviceCall(const Inputs& inputs, bool with_lse = true);

  /// With the emulator's settings as they are. The workspace is poisoned, of the planned size, and off any alignment.
  [[nodiscard]] Result run(const Overrides& overrides = {}) const;
  /// The outputs as they are now, once the device is idle.
  [[nodiscard]] Result result() const;

  /// Puts numbers out of range among the lengths, offsets and page ids on the device.
  void spoil_lengths(std::uint64_t seed) const;

  Operand q, k, v;
  Options options;
  Outputs outputs;

 private:
  Inputs inputs_;
};

/// From the host to the device or back, once the device is idle.
void copy_bytes(const void* from, void* to, std::size_t bytes);

/// Sets the emulator's settings for its own lifetime.
class WithSettings {
 public:
  explicit WithSettings(const cuda::emulator::Settings& settings) { cuda::emulator::settings() = settings; }
  WithSettings(const WithSettings&) = delete;
  ~WithSettings() { cuda::emulator::settings() = {}; }
};

}  // namespace fourstroke::test
