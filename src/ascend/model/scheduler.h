// Plays the programs of one core group on its asynchronous pipes.
#pragma once

#include "ascend/model/timeline.h"

namespace fourstroke::ascend::model {

struct Performance {
  uint32_t launch = 0, group = 0;
  Bandwidth bandwidth{};
  uint64_t checked_instructions = UINT64_MAX;  ///< After so many, accesses are no longer judged.
  /// For programs whose recording was cut short: they are bound to get stuck, but only after this many tiles.
  std::optional<size_t> whole_tiles{};
};

/// Accesses are judged by what synchronization guarantees, so a race is found in whatever order they are played. If
/// the read happens to come first, it shows as one of unwritten memory. Nothing after a deadlock.
std::optional<Timing> play(const GroupProgram& programs, const Performance& performance, HazardLog& log);

}  // namespace fourstroke::ascend::model
