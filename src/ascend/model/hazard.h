// What the model finds wrong with a kernel.
#pragma once

#include <optional>

#include "ascend/model/program.h"
#include "plan/json.h"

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
  use_after_free,  ///< A queue's tensor used, or freed again, after FreeTensor.
  never_freed,     ///< A queue's tensor that is still out when the kernel ends.
  empty_queue,     ///< DeQue with nothing to take.
  full_queue,      ///< AllocTensor without a free buffer, or EnQue beyond the queue's depth.
};

const char* name_of(HazardKind kind);

/// A call, and where it ran.
struct Place {
  const char* call = "";
  Site site{};
  std::string core, pipe;

  [[nodiscard]] std::string text() const;
};

struct Hazard : Place {
  HazardKind kind{};
  std::string buffer;  ///< Or the flag.
  std::string message;
  std::optional<Place> other{};  ///< The call that it collides with.
  std::string remedy{};

  [[nodiscard]] std::string source() const { return name_of(site); }
  [[nodiscard]] std::string text() const;
  [[nodiscard]] JsonObject to_json() const;
};

/// A mistake in a loop shows on every turn and every core, so only its first sighting is kept.
class HazardLog {
 public:
  void add(Hazard hazard);
  /// For a read that only came too early, and is about to be reported as a race.
  void forget_unwritten(Site site);
  [[nodiscard]] const std::vector<Hazard>& hazards() const { return hazards_; }

 private:
  std::vector<Hazard> hazards_;
};

}  // namespace fourstroke::ascend::model
