#include "plan/ascend/design.h"

#include "plan/overrides.h"

namespace fourstroke::ascend {
namespace {

const char* missing_feature(const Problem& problem) {
  const auto starts_late = [](const Sequence& sequence) { return sequence.valid_keys.begin != 0; };
  if (problem.layout == Layout::thd) return "packed sequences";
  if (problem.block_table) return "block_table";
  if (problem.windowed()) return "window";
  if (problem.chunk != 0) return "chunk";
  if (problem.mask) return "mask";
  if (problem.block_mask) return "block_mask";
  if (problem.indices) return "indices";
  if (problem.softcap != 0) return "softcap";
  if (problem.alibi_slopes) return "alibi_slopes";
  if (problem.sinks) return "sinks";
  if (std::any_of(problem.sequences.begin(), problem.sequences.end(), starts_late)) return "kv_starts";
  return nullptr;
}

/// The keys that the causal queries at positions 0 to end - 1 see between them.
double causal_area(int64_t end, int64_t keys) {
  const auto rows = static_cast<double>(std::max<int64_t>(end, 0));
  const double triangle = std::min(rows, static_cast<double>(keys));
  return triangle * (triangle + 1) / 2 + (rows - triangle) * static_cast<double>(keys);
}

uint32_t read_decision(const Overrides& overrides, const Decision& decision) {
  if (const auto [first, second] = decision.words; first != nullptr) {
    const auto word = choice_override(overrides, decision.name, {first, second});
    if (!word) return 0;
    return *word == first ? 1 : 2;
  }
  const int64_t value = integer_override(overrides, decision.name, decision.least, decision.most).value_or(0);
  if (value % decision.step != 0) fail(decision.name, " is ", value, "; expected a multiple of ", decision.step);
  return value;
}

}  // namespace

std::string refusal(const Problem& problem) {
  if (problem.dtype != DType::float16 && problem.dtype != DType::bfloat16) {
    return concat("q is ", name_of(problem.dtype), "; the Ascend kernel takes float16 or bfloat16");
  }
  if (const int64_t width = std::max(problem.head_dim, problem.v_head_dim); width > kMaxHeadWidth) {
    return concat("the head width is ", width, "; the Ascend kernel takes up to ", kMaxHeadWidth);
  }
  // A strided copy to GM counts the bytes between two tokens in 32 bits.
  if (constexpr int64_t kMaxHeads = 1 << 22; problem.heads > kMaxHeads) {
    return concat("q has ", problem.heads, " heads; the Ascend kernel takes up to ", kMaxHeads);
  }
  const char* feature = missing_feature(problem);
  return feature != nullptr ? concat("the Ascend kernel does not take ", feature) : "";
}

Workload::Workload(const Problem& problem)
    : batch(problem.batch()),
      kv_heads(problem.kv_heads),
      group(problem.group),
      q_len(problem.q_tokens),
      kv_capacity(problem.kv_capacity),
      head_dim(problem.head_dim),
      v_head_dim(problem.v_head_dim),
      dtype(problem.dtype),
      layout(problem.layout),
      scale(static_cast<float>(problem.scale)),
      causal(problem.causal) {
  if (q_len == 0) return;
  for (const Sequence& sequence : problem.sequences) {
    const int64_t end = sequence.q_offset + q_len;
    const uint32_t keys = causal ? keys_up_to(end - 1, sequence.valid_keys.end) : sequence.valid_keys.end;
    mean_keys += causal ? (causal_area(end, keys) - causal_area(sequence.q_offset, keys)) / q_len : keys;
    longest_keys = std::max(longest_keys, keys);
    stored_keys += keys;
  }
  mean_keys /= std::max(batch, 1U);
}

Schedule Design::schedule() const {
  if (stages == 2) return {.v1_lag = 0, .c2_lag = preload, .v2_lag = preload, .tiles_in_flight = preload + 1};
  return {.v1_lag = 1, .c2_lag = preload, .v2_lag = preload + 1, .v2_before_v1 = true, .tiles_in_flight = preload};
}

uint64_t Design::row_blocks(const Workload& workload) const {
  return uint64_t{workload.batch} * workload.kv_heads * ceil_div(workload.q_len, block_q) *
         ceil_div(workload.group, heads_per_task);
}

std::string target_of(const Chip& chip) { return std::string("ascend-").append(chip.name); }

const Chip& chip_of_target(std::string_view target) {
  std::string names;
  for (const Chip& chip : kChips) {
    if (target_of(chip) == target) return chip;
    names.append(names.empty() ? "" : ", ").append(target_of(chip));
  }
  fail("target is '", target, "'; expected an Ascend chip: ", names);
}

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
  if (pinned.heads_per_task > workload.group) {
    fail("heads_per_task is ", pinned.heads_per_task, "; only ", workload.group, " query heads share a KV head");
  }
  if (pinned.cores_used > chip.cores)
    fail("cores_used is ", pinned.cores_used, "; the ", chip.name, " has ", chip.cores);
  return pinned;
}

}  // namespace fourstroke::ascend
