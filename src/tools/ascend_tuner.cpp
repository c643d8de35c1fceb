#include "tools/ascend_tuner.h"

#include "plan/ascend/checklist.h"
#include "plan/json.h"

namespace fourstroke::ascend {
namespace {

// Instructions a core: a short sample sorts all plans, and a long one settles the first few.
constexpr uint64_t kShortSample = 12'000, kLongSample = 200'000;
constexpr size_t kFinalists = 8, kShown = 5;

/// The first four follow from the others. SoftmaxFlashV2 is not supported in such a kernel, and its cost is a guess.
constexpr std::array kNotTuned{&Design::cores_used, &Design::state_slots, &Design::rescale_slots, &Design::p_slots,
                               &Design::softmax};

bool faster(const TunedPlan& a, const TunedPlan& b) { return a.estimated_us < b.estimated_us; }

/// Fewer heads a task than would fit cost only time, which is what the search measures.
bool is_legal(const KernelPlan& plan) {
  const std::vector<Check> checks = run_checklist(plan, find_limits(plan));
  return std::all_of(checks.begin(), checks.end(), [](const Check& check) {
    const std::string_view id = check.id;
    return check.ok || id == "I2" || id == "O15" || id == "10";
  });
}

class Tuner {
 public:
  Tuner(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& pinned)
      : problem_(problem), tables_(tables), chip_(chip), pinned_(pinned), default_(make_plan(problem, chip, pinned)) {}

  Tuning run() {
    const TunedPlan by_default = timed(default_, pinned_, kLongSample);
    attempt({});
    try_tiles();
    std::stable_sort(tried_.begin(), tried_.end(), faster);
    for (size_t start = std::min<size_t>(tried_.size(), 2); start-- > 0;) climb(tried_[start]);
    std::stable_sort(tried_.begin(), tried_.end(), faster);

    std::vector<TunedPlan> best{by_default};
    for (size_t index = 0; index < std::min(tried_.size(), kFinalists); ++index) {
      const TunedPlan& plan = tried_[index];
      if (plan.design != default_.design)
        best.push_back(timed(make_plan(problem_, chip_, plan.set), plan.set, kLongSample));
    }
    std::stable_sort(best.begin(), best.end(), faster);
    best.resize(std::min(best.size(), kShown));
    return {by_default, best, tried_.size()};
  }

 private:
  [[nodiscard]] TunedPlan timed(const KernelPlan& plan, const Overrides& set, uint64_t instructions) const {
    const model::Simulation simulation = model::sample(plan, problem_, tables_, instructions, 0);
    const double us = simulation.hazards.empty() ? simulation.estimated_us : kInfinity;
    return {set, plan.design, plan.roofline.estimated_us(), us};
  }

  /// Nothing for a plan that is refused, illegal or known.
  std::optional<TunedPlan> attempt(Overrides set) {
    for (const auto& [name, value] : pinned_) set[name] = value;
    try {
      const KernelPlan plan = make_plan(problem_, chip_, set);
      const auto same = [&](const TunedPlan& known) { return known.design == plan.design; };
      if (std::any_of(tried_.begin(), tried_.end(), same) || !is_legal(plan)) return std::nullopt;
      return tried_.emplace_back(timed(plan, set, kShortSample));
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void try_tiles() {
    const Workload& workload = default_.workload;
    for (const uint32_t rows : {16U, 32U, 48U, 64U, 96U, 128U, 160U, 192U, 256U}) {
      const uint32_t heads = std::min(rows, workload.group);
      const uint32_t tokens = std::clamp(rows / heads, 1U, std::max(workload.q_len, 1U));
      for (const uint32_t keys : {64U, 128U, 192U, 256U, 384U, 512U, 768U, 1024U}) {
        if (keys >= workload.longest_keys + 2 * kLanes) break;
        attempt({{"block_q", concat(tokens)}, {"heads_per_task", concat(heads)}, {"block_kv", concat(keys)}});
      }
    }
  }

  /// Halves, doubles and steps one decision at a time, and keeps what gains. The planner fits the others around it.
  void climb(TunedPlan best) {
    for (bool gained = true; gained;) {
      gained = false;
      for (const Decision& decision : kDecisions) {
        if (std::count(kNotTuned.begin(), kNotTuned.end(), decision.field) != 0) continue;
        const uint32_t value = best.design.*decision.field;
        for (const uint32_t other :
             {value - decision.step, value + decision.step, pad(value / 2, decision.step), 2 * value}) {
          if (other < decision.least || other > decision.most) continue;
          Overrides set = best.set;
          set[decision.name] = decision.text(other);
          const std::optional<TunedPlan> plan = attempt(set);
          if (!plan || plan->estimated_us > 0.995 * best.estimated_us) continue;
          best = *plan;
          gained = true;
        }
      }
    }
  }

  const Problem& problem_;
  const Tables& tables_;
  const Chip& chip_;
  const Overrides& pinned_;
  KernelPlan default_;
  std::vector<TunedPlan> tried_;
};

JsonObject json_of(const TunedPlan& plan) {
  JsonObject set;
  for (const auto& [name, value] : plan.set) set.add(name, value);
  JsonObject json;
  json.add("estimated_us", plan.estimated_us).add("closed_form_us", plan.closed_form_us);
  return json.add("m_eff", plan.design.m_eff()).add("block_kv", plan.design.block_kv).add("set", set);
}

}  // namespace

std::string Tuning::to_json() const {
  std::vector<JsonObject> plans;
  std::transform(best.begin(), best.end(), std::back_inserter(plans), json_of);
  return JsonObject().add("tried", tried).add("default", json_of(by_default)).add("best", plans).text();
}

Tuning tune(const Problem& problem, const Tables& tables, const Chip& chip, const Overrides& pinned) {
  return Tuner(problem, tables, chip, pinned).run();
}

}  // namespace fourstroke::ascend
