// merge() without its checks, for callers that made the parts themselves.
#pragma once

#include "cpu/kernel_table.h"

namespace fourstroke {

void run_merge(const cpu::Merge& merge, Executor& executor);

}  // namespace fourstroke
