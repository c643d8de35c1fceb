#include "plan/ascend/limits.h"

#include <iomanip>

namespace fourstroke::ascend {
namespace {

/// The next value on the way to the optimum; the present one if it is there.
struct Step {
  uint32_t Design::*field;
  uint32_t better;
  const char* optimum;
};

std::vector<Step> steps_of(const Workload& workload, const Design& design) {
  const auto towards = [](uint32_t value, uint32_t next, uint32_t best) {
    return std::max(value, std::min(next, best));
  };
  const uint32_t more_rows = static_cast<uint32_t>(ceil_div(design.padded_rows() + kFractal, design.heads_per_task));
  const uint32_t widest = std::max(design.block_kv, workload.padded_v_dim());
  return {
      {&Design::block_q, towards(design.block_q, more_rows, workload.q_len), "every query token"},
      {&Design::block_kv,
       design.block_kv >= workload.longest_keys ? design.block_kv : towards(design.block_kv, 2 * design.block_kv, 1984),
       "every key"},
      {&Design::heads_per_task, towards(design.heads_per_task, design.heads_per_task + 1, workload.group),
       "the whole group, so K and V are read once"},
      {&Design::k_base, towards(design.k_base, design.k_base + kFractal, workload.padded_dim()), "C1 in one pass"},
      {&Design::n_base, towards(design.n_base, design.n_base + kFractal, widest), "each product in one piece"},
      {&Design::chunk_rows, design.half_rows(), "V1 and V2 in one piece"},
      {&Design::o_acc, kInUb, "no traffic for O_acc"},
      {&Design::handoff, kOnChip, "no traffic for S, P and PV"},
      {&Design::preload, 3, "the deepest overlap"},
      {&Design::query_slots, 2, "the next task's Q loads early"},
      {&Design::kv_slots, std::min(design.kv_slots + 1, 4U), "K and V each double-buffered"},
      {&Design::l0_slots, 2, "loads overlap products"},
      {&Design::l0c_slots, std::min(design.l0c_slots + 1, 4U), "both products double-buffered"},
      {&Design::score_slots, std::max(design.score_slots, 2U), "double-buffered"},
      {&Design::pv_slots, std::max(design.pv_slots, 2U), "double-buffered"},
  };
}

Limit limit_of(const KernelPlan& plan, const Decision& decision, const Step& step) {
  const Chip& chip = plan.chip;
  if (step.better == plan.design.*step.field) return {decision, Bound::optimum, concat("optimum: ", step.optimum)};
  if (step.field == &Design::handoff && !chip.has_direct_paths()) {
    return {decision, Bound::hardware, concat("the ", chip.name, " has no path from L0C to UB")};
  }
  Design better = plan.design;
  better.*step.field = step.better;
  better.cores_used = std::min<uint64_t>(better.cores_used, better.row_blocks(plan.workload) * better.kv_splits);
  const Footprint footprint = lay_out(chip, plan.workload, better);
  const std::string at = concat("at ", decision.text(step.better), ", ");
  if (const auto memory = footprint.overflow(chip)) {
    return {decision, Bound::hardware, at + describe_overflow(chip, footprint, *memory)};
  }
  if (plan.pinned.*step.field != 0)
    return {decision, Bound::caller, concat("set by the caller; ", decision.text(step.better), " would fit")};
  const double us = estimate(chip, plan.workload, better, footprint.used(Memory::gm)).estimated_us();
  // The planner tries a grid of tiles, so a neighbour may gain a little. The estimate is not that fine.
  constexpr double kResolution = 0.05;
  const bool gains = us < (1 - kResolution) * plan.roofline.estimated_us();
  return {decision, gains ? Bound::nothing : Bound::estimate,
          concat(at, "the estimate is ", std::setprecision(4), us, " us against ", plan.roofline.estimated_us())};
}

}  // namespace

std::vector<Limit> find_limits(const KernelPlan& plan) {
  std::vector<Limit> limits;
  for (const Step& step : steps_of(plan.workload, plan.design)) {
    const auto same = [&](const Decision& decision) { return decision.field == step.field; };
    limits.push_back(limit_of(plan, *std::find_if(kDecisions.begin(), kDecisions.end(), same), step));
  }
  return limits;
}

}  // namespace fourstroke::ascend
