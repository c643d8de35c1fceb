// Gives every buffer of a design its place. The only formula for capacity: the kernel reads the result.
#pragma once

#include <optional>
#include <span>

#include "plan/ascend/design.h"

namespace fourstroke::ascend {

struct NamedBuffer {
  const char* name;
  Buffer BufferLayout::*field;
};

/// Of each kernel, and of the workspace that they share. A buffer that a design does without has no slots.
std::span<const NamedBuffer> attention_buffers();
std::span<const NamedBuffer> combine_buffers();

struct Footprint {
  BufferLayout layout;
  std::array<uint64_t, 6> bytes{};  ///< By Memory; for GM, the workspace.

  [[nodiscard]] uint64_t used(Memory memory) const { return bytes.at(static_cast<size_t>(memory)); }
  /// The first memory that is too small.
  [[nodiscard]] std::optional<Memory> overflow(const Chip& chip) const;
};

Footprint lay_out(const Chip& chip, const Workload& workload, const Design& design);

struct StagedScales {
  ScaleLayout layout;
  uint64_t bytes = 0;
};

/// Sized from the keys that there are, not from the capacity of the cache.
StagedScales lay_out_scales(const Workload& workload, const Design& design);

inline uint32_t v0_lead(const Workload& workload) { return workload.numbers == Numbers::antiquant ? 1 : 0; }

/// Such as "left 2 x 32768".
std::string list_buffers(const BufferLayout& layout, Memory memory);

/// Such as "UB would need 262144 bytes and has 253952".
std::string describe_overflow(const Chip& chip, const Footprint& footprint, Memory memory);

}  // namespace fourstroke::ascend
