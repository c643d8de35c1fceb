#include "cases.h"

namespace fourstroke::ascend {
namespace {

std::string list(const std::vector<model::Hazard>& hazards) {
  std::string text;
  for (const model::Hazard& hazard : hazards) text += "\n" + hazard.text();
  return text;
}

}  // namespace

std::string Case::text() const {
  std::string text =
      concat(chip, " seed ", seed, ": batch ", batch, ", heads ", heads, "/", kv_heads, ", ", q_len, " x ", kv_len,
             ", widths ", dim, "/", v_dim, ", ", name_of(dtype), causal ? ", causal" : "");
  for (const auto& [name, value] : set) text += concat(" ", name, "=", value);
  return text;
}

Problem Case::problem() const {
  const auto shaped = [&](int64_t tokens, int64_t count, int64_t width) {
    if (layout == Layout::bhsd) return Tensor(nullptr, dtype, {batch, count, tokens, width});
    return Tensor(nullptr, dtype, {batch, tokens, count, width});
  };
  Options options{.layout = layout, .scale = scale, .causal = causal};
  if (q_offset) options.q_offset = *q_offset;
  if (!kv_lens.empty()) options.kv_lens = Tensor(kv_lens.data(), DType::int64, {batch});
  return make_problem(shaped(q_len, heads, dim), shaped(kv_len, kv_heads, dim), shaped(kv_len, kv_heads, v_dim),
                      options);
}

testing::AssertionResult found(const Outcome& outcome, model::HazardKind kind, const std::string& place) {
  const auto& hazards = outcome.simulation.hazards;
  for (const model::Hazard& hazard : hazards) {
    if (hazard.kind == kind && hazard.buffer.find(place) != std::string::npos) return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "no " << name_of(kind) << " in '" << place << "' among:" << list(hazards);
}

testing::AssertionResult clean(const Outcome& outcome) {
  if (!outcome.simulation.hazards.empty()) return testing::AssertionFailure() << list(outcome.simulation.hazards);
  if (outcome.accurate() && outcome.error <= 2 * outcome.rounding) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "error " << outcome.error << ", rounding " << outcome.rounding << ", lse error "
                                     << outcome.lse_error;
}

}  // namespace fourstroke::ascend
