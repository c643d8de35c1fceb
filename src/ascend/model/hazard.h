// What the model finds wrong with a kernel.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fourstroke::ascend::model {

enum class HazardKind : uint8_t {
  race,            ///< Two accesses, one a write, that no synchronization puts in order.
  overwritten,     ///< A result replaced before anything has read it.
  unwritten,       ///< A read of memory that nothing has written.
  overflow,        ///< An access beyond its tensor or its memory.
  misaligned,      ///< An address or a stride that breaks an alignment rule.
  bad_parameter,   ///< Any other argument that the API forbids.
  deadlock,        ///< A wait that nothing will ever release.
  mode_mismatch,   ///< A flag set in one mode and awaited in another.
  flag_overflow,   ///< More sets may be pending than the flag can count.
  flag_leftover,   ///< A flag still set when the kernel ends.
  unsupported,     ///< A mode, pipe or data path that the chip lacks.
  softmax_tiling,  ///< SoftmaxFlashV2 at odds with its tiling.
};

const char* name_of(HazardKind kind);

struct Hazard {
  HazardKind kind;
  std::string core, pipe;
  std::string buffer;  ///< Or the flag.
  std::string source;  ///< file:line
  std::string message;

  [[nodiscard]] std::string text() const;
};

/// A mistake in a loop shows on every turn and every core, so only its first sighting is kept.
class HazardLog {
 public:
  void add(Hazard hazard);
  [[nodiscard]] const std::vector<Hazard>& hazards() const { return hazards_; }

 private:
  std::vector<Hazard> hazards_;
};

}  // namespace fourstroke::ascend::model
