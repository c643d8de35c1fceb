// The buffers by name, for reports.
#pragma once

#include <span>

#include "plan/ascend/layout.h"

namespace fourstroke::ascend {

struct NamedBuffer {
  const char* name;
  Buffer BufferLayout::*field;
};

/// Of each kernel; the first also has the workspace. A buffer that a design does without has no slots.
std::span<const NamedBuffer> attention_buffers();
std::span<const NamedBuffer> prepare_buffers();
std::span<const NamedBuffer> combine_buffers();

/// Such as "left 2 x 32768".
std::string list_buffers(const BufferLayout& layout, Memory memory);

/// Such as "UB would need 262144 bytes and has 253952".
std::string describe_overflow(const Chip& chip, const Footprint& footprint, Memory memory);

}  // namespace fourstroke::ascend
