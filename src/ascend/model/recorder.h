// Turns a call of the Ascend C API into an instruction, after checking the rules that need no other instruction.
#pragma once

#include "ascend/model/api/tensor.h"
#include "ascend/model/cost.h"
#include "ascend/model/device.h"
#include "core/error.h"

namespace fourstroke::ascend::model {

/// While it lives, this thread's API calls are those of one core.
struct Recorder {
  Recorder(Device& on_device, uint32_t in_group, int as_core, Program& into);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  static Recorder& current();

  /// Thrown through the kernel to end a sample.
  struct Enough {};
  void add(Instruction&& instruction);

  Device& device;
  uint32_t group;
  int core;
  Program& program;
  size_t tiles = 0;
};

/// An instruction in the making. One that breaks a rule is reported and never runs.
class Call {
 public:
  Call(const char* name, Pipe pipe, Site site);

  [[nodiscard]] const Chip& chip() const { return recorder_.device.chip(); }
  [[nodiscard]] int core() const { return recorder_.core; }
  Instruction& instruction() { return instruction_; }

  /// Declares an operand, which must lie in `memory`, and returns its first byte. Reads come first.
  template <class T = uint8_t>
  T* operand(Use use, Memory memory, const Address& address, const Extent& extent) {
    return reinterpret_cast<T*>(declare(use, memory, address, extent));
  }

  /// Names the buffer that reports speak of, as each operand does in its turn.
  void about(const Address& address) { subject_ = address; }

  template <class... Parts>
  void require(bool holds, HazardKind kind, const Parts&... parts) {
    if (!holds) reject(kind, concat(parts...));
  }
  void require_between(const char* name, uint64_t value, uint64_t least, uint64_t most);
  void require_direct_paths(const char* feature);

  [[nodiscard]] bool valid() const { return valid_; }
  void takes(Effort effort) { effort_ = effort; }
  void issue();

  template <class Compute>
  void issue(const Compute& compute) {
    if (!recorder_.device.sample()) instruction_.compute = compute;
    issue();
  }

 private:
  uint8_t* declare(Use use, Memory memory, const Address& address, const Extent& extent);
  void reject(HazardKind kind, const std::string& message);

  Recorder& recorder_;
  Instruction instruction_;
  Address subject_;
  Effort effort_;
  bool valid_ = true;
};

}  // namespace fourstroke::ascend::model
