#pragma once

#include <cstdint>

namespace fourstroke::test {

/// How often any thread has called operator new.
std::int64_t allocations();

}  // namespace fourstroke::test
