// Whether the Ascend kernel takes a problem, and the problem as its planner sees it.
#pragma once

#include "core/problem.h"
#include "plan/ascend/workload.h"

namespace fourstroke::ascend {

inline constexpr Features kFeatures = [] {
  using enum Feature;
  return Features{quantized_q, int8,        mxfp8,        channel_scales, out_format, packed,
                  kv_starts,   block_table, rope,         causal,         window,     keep_first,
                  chunk,       mask,        float64_mask, block_mask,     softcap,    sinks};
}();

/// Why the kernel does not take the types, the sizes or the combination of features of a problem; empty if it does.
std::string limits(const Problem& problem, const Chip& chip);

Workload summarize(const Problem& problem);

}  // namespace fourstroke::ascend
