// The decisions that a caller's overrides take out of the planner's hands.
#pragma once

#include "plan/cpu/plan.h"
#include "plan/overrides.h"

namespace fourstroke::cpu {

struct Forced {
  std::optional<Kernel> kernel;
  std::optional<int64_t> block_q, block_kv, heads_per_task, kv_splits;
  std::optional<Arithmetic> arithmetic{};
  std::optional<bool> int16{};
};

inline Forced read_overrides(const Overrides& overrides) {
  if (overrides.empty()) return {};
  check_override_names(overrides, {"kernel", "arithmetic", "block_q", "block_kv", "heads_per_task", "kv_splits"});
  Forced forced{{},
                integer_override(overrides, "block_q", 1, kMaxTaskRows),
                integer_override(overrides, "block_kv", 16, kMaxBlockKv),
                integer_override(overrides, "heads_per_task", 1, kMaxTaskRows),
                integer_override(overrides, "kv_splits", 1, 1024)};
  if (const auto kernel = choice_override(overrides, "kernel", {"few_rows", "many_rows"})) {
    forced.kernel = *kernel == "few_rows" ? Kernel::decode : Kernel::prefill;
  }
  if (const auto arithmetic = choice_override(overrides, "arithmetic", {"float32", "bfloat16", "int16"})) {
    forced.int16 = *arithmetic == "int16";
    if (*arithmetic != "int16")
      forced.arithmetic = *arithmetic == "float32" ? Arithmetic::float32 : Arithmetic::bfloat16;
  }
  if (forced.block_kv && *forced.block_kv % 16 != 0)
    fail("block_kv is ", *forced.block_kv, "; expected a multiple of 16");
  return forced;
}

}  // namespace fourstroke::cpu
