// The host tiling: gives every buffer of a design its place, and makes the TilingData. This is the only formula for
// capacity, and the kernel reads its result. C++17: an exported project has this file.
#pragma once

#include <optional>

#include "plan/ascend/design.h"

namespace fourstroke::ascend {

inline constexpr uint32_t kEventIds = 6;  ///< To each pair of pipes.
inline constexpr uint64_t kCacheLine =
    512;  ///< Of L2. Slots of the workspace that share no line never stall each other.

struct Footprint {
  BufferLayout layout;
  ScaleLayout scales;
  std::array<uint64_t, 6> bytes{};  ///< By Memory; for GM, the workspace.

  [[nodiscard]] uint64_t used(Memory memory) const { return bytes.at(static_cast<size_t>(memory)); }
  /// The first memory that is too small.
  [[nodiscard]] std::optional<Memory> overflow(const Chip& chip) const;
};

Footprint lay_out(const Chip& chip, const Workload& workload, const Design& design);
TilingData tiling_of(const Workload& workload, const Design& design, const Footprint& footprint);

inline uint32_t v0_lead(const Workload& workload) { return workload.numbers == Numbers::antiquant ? 1 : 0; }

}  // namespace fourstroke::ascend
