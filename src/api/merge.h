// merge() without its checks, for callers that made the parts themselves.
#pragma once

#include "cpu/kernel_table.h"

namespace fourstroke {

/// Where merge() and write_kv() expect their tensors, going by the first. So they refuse one on any other device.
inline Device host_or_cuda(const Tensor& first) {
  return first.location().kind == DeviceKind::cuda ? first.location() : Device{};
}

void run_merge(const cpu::Merge& merge, Executor& executor);

}  // namespace fourstroke
