// Turns a call of the Ascend C API into an instruction, after checking the rules that need no other instruction.
#pragma once

#include "ascend/model/device.h"
#include "ascend/model/group.h"

namespace fourstroke::ascend::model {

/// Thrown for a call that a chip would take, but the model does not.
struct NotModelled : Error {
  using Error::Error;
};

/// An instruction in the making. One that breaks a rule is reported and never runs.
class Call {
 public:
  Call(const char* name, Pipe pipe, Site site);

  [[nodiscard]] const Chip& chip() const { return core_.group.launch.device.chip(); }
  [[nodiscard]] bool on_950() const { return chip().generation == Generation::a5; }
  /// Only on a vector core with a TPipe. Without one, the vendor's guide leaves all synchronization to the kernel.
  [[nodiscard]] bool compiler_syncs() const;
  [[nodiscard]] const Launch& launch() const { return core_.group.launch.asked; }
  [[nodiscard]] Core& core() const { return core_; }
  Instruction& instruction() { return instruction_; }

  /// Declares an operand, which must lie in `memory`, and returns its first byte. Reads come first. A run starts at a
  /// multiple of `alignment`, which by default is that of the memory.
  template <class T = uint8_t>
  T* operand(Use use, Memory memory, const Address& address, const Extent& extent, uint64_t alignment = 0) {
    return reinterpret_cast<T*>(declare(use, memory, address, extent, alignment));
  }

  /// Names the buffer that reports speak of, as each operand does in its turn.
  void about(const Address& address) { subject_ = address; }

  template <class... Parts>
  void require(bool holds, HazardKind kind, const Parts&... parts) {
    if (!holds) reject(kind, concat(parts...));
  }
  void require_between(const char* name, uint64_t value, uint64_t least, uint64_t most);
  void require_950(const char* feature);
  void require_modelled(bool holds, const char* form) const;

  [[nodiscard]] bool valid() const { return valid_; }
  /// Without this, an instruction costs what its copy from the first operand to the last does.
  void takes(double cycles, double latency = 0) {
    instruction_.cost = {static_cast<float>(cycles), static_cast<float>(latency)};
  }
  void issue();

  template <class Compute>
  void issue(const Compute& compute) {
    if (!launch().sample) instruction_.compute = compute;
    issue();
  }

 private:
  uint8_t* declare(Use use, Memory memory, const Address& address, const Extent& extent, uint64_t alignment);
  void reject(HazardKind kind, const std::string& message);
  [[nodiscard]] Cost copy_cost() const;

  Core& core_;
  Instruction instruction_;
  Address subject_;
  bool valid_ = true;
};

/// GM for an address that lies nowhere, which a call then refuses.
inline Memory memory_of(const Address& address) {
  return address.storage != nullptr ? address.storage->memory : Memory::gm;
}
Memory memory_of(AscendC::TPosition position);

/// Sets or awaits an event with any id. The API's own calls use those above the 8 that kernels have.
void signal_event(const char* name, Action action, Pipe from, Pipe to, uint16_t id, Site site);
inline constexpr uint16_t kPrivateEvents = 8;

/// Reports a tensor of a queue that has been freed since it was taken. Returns whether it has not.
bool check_not_freed(Core& core, const Address& address, const char* call, Site site, Pipe pipe);

}  // namespace fourstroke::ascend::model
