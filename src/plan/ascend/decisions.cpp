#include "plan/ascend/decisions.h"

#include "plan/overrides.h"

namespace fourstroke::ascend {
namespace {

uint32_t read_decision(const Overrides& overrides, const Decision& decision) {
  if (const auto [first, second, third] = decision.words; first != nullptr) {
    const auto word = third != nullptr ? choice_override(overrides, decision.name, {first, second, third})
                                       : choice_override(overrides, decision.name, {first, second});
    if (!word) return 0;
    return *word == first ? 1 : *word == second ? 2 : 3;
  }
  const int64_t value = integer_override(overrides, decision.name, decision.least, decision.most).value_or(0);
  if (value % decision.step != 0) fail(decision.name, " is ", value, "; expected a multiple of ", decision.step);
  return value;
}

}  // namespace

Design read_pinned(const Overrides& overrides, const Chip& chip, const Workload& workload) {
  for (const auto& entry : overrides) {
    const auto named = [&](const Decision& decision) { return entry.first == decision.name; };
    if (std::any_of(kDecisions.begin(), kDecisions.end(), named)) continue;
    std::string names;
    for (const Decision& decision : kDecisions) names.append(names.empty() ? "" : ", ").append(decision.name);
    fail("the decision to override is '", entry.first, "'; expected one of: ", names);
  }
  Design pinned;
  for (const Decision& decision : kDecisions) pinned.*decision.field = read_decision(overrides, decision);
  if (pinned.handoff == kOnChip && !chip.has_direct_paths()) {
    fail("handoff is 'chip', but the ", chip.name, " has no path from L0C to UB; expected gm");
  }
  if (pinned.balance == kDynamic && !chip.has_scalar_atomics()) {
    fail("balance is 'dynamic', but the ", chip.name,
         " has no scalar atomics for a shared counter; expected zigzag or round_robin");
  }
  if (pinned.heads_per_task > workload.group) {
    fail("heads_per_task is ", pinned.heads_per_task, "; only ", workload.group, " query heads share a KV head");
  }
  if (workload.numbers == Numbers::mxfp8) pinned.row_step = kVectorCores * kFractal;
  if (pinned.handoff == kInGm && chip.has_direct_paths() && workload.numbers != Numbers::plain) {
    fail("handoff is 'gm', but the quantized kernels of the ", chip.name,
         " are built to hand off on chip; expected chip");
  }
  const auto check_step = [&](const char* name, uint32_t value, uint32_t step) {
    if (value % step != 0)
      fail(name, " is ", value, "; expected a multiple of ", step, " for ", name_of(workload.numbers));
  };
  check_step("k_base", pinned.k_base, workload.depth_step());
  check_step("n_base", pinned.n_base, kBlockBytes / workload.operand_bytes());
  check_step("chunk_rows", pinned.slice_rows, pinned.row_step / kVectorCores);
  if (pinned.query_slots + pinned.kv_slots > kEventIds) {
    fail("query_slots and kv_slots add up to ", pinned.query_slots + pinned.kv_slots, "; they share ", kEventIds,
         " event ids");
  }
  if (pinned.cores_used > chip.cores)
    fail("cores_used is ", pinned.cores_used, "; the ", chip.name, " has ", chip.cores);
  return pinned;
}

}  // namespace fourstroke::ascend
