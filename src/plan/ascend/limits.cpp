#include "plan/ascend/limits.h"

#include <iomanip>

namespace fourstroke::ascend {
namespace {

Limit limit_of(const KernelPlan& plan, const Decision& decision, const Step& step) {
  const Chip& chip = plan.chip;
  if (step.better == plan.design.*step.field) return {decision, Bound::optimum, concat("optimum: ", step.optimum)};
  const std::optional<Design> stepped = step.applied_to(
      chip, plan.workload, plan.design, plan.pinned.cores_used != 0 ? plan.pinned.cores_used : chip.cores);
  if (!stepped) return {decision, Bound::hardware, step.obstacle(chip, plan.workload, plan.design)};
  const Design& better = *stepped;
  const Footprint footprint = lay_out(chip, plan.workload, better);
  const std::string at = concat("at ", decision.text(step.better), ", ");
  if (const auto memory = footprint.overflow(chip)) {
    return {decision, Bound::hardware, at + describe_overflow(chip, footprint, *memory)};
  }
  if (plan.pinned.*step.field != 0)
    return {decision, Bound::caller, concat("set by the caller; ", decision.text(step.better), " would fit")};
  const double us = estimate(chip, plan.workload, better, footprint.used(Memory::gm)).estimated_us();
  const bool gains = us < (1 - kResolution) * plan.roofline.estimated_us();
  return {decision, gains ? Bound::nothing : Bound::estimate,
          concat(at, "the estimate is ", std::setprecision(4), us, " us against ", plan.roofline.estimated_us())};
}

}  // namespace

std::vector<Step> steps_of(const Workload& workload, const Design& design) {
  const auto towards = [](uint32_t value, uint32_t next, uint32_t best) {
    return std::max(value, std::min(next, best));
  };
  const uint32_t more_rows =
      static_cast<uint32_t>(ceil_div(design.padded_rows() + design.row_step, design.heads_per_task));
  const bool mx = workload.numbers == Numbers::mxfp8;
  const uint32_t widest = std::max(design.block_kv, workload.padded_v_dim());
  return {
      {&Design::block_q, towards(design.block_q, more_rows, workload.q_len), "every query token"},
      {&Design::block_kv,
       design.block_kv >= workload.longest_keys ? design.block_kv
                                                : towards(design.block_kv, 2 * design.block_kv, mx ? kMxSlice : 1984),
       mx ? "a whole slice of the sub-loop" : "every key"},
      {&Design::heads_per_task, towards(design.heads_per_task, design.heads_per_task + 1, workload.group),
       "the whole group, so K and V are read once"},
      {&Design::k_base, towards(design.k_base, design.k_base + workload.depth_step(), workload.padded_dim()),
       "C1 in one pass"},
      {&Design::n_base, towards(design.n_base, design.n_base + kBlockBytes / workload.operand_bytes(), widest),
       "each product in one base block"},
      {&Design::slice_rows, design.core_rows(), "V1 and V2 in one slice"},
      {&Design::o_acc, kInUb, "no traffic for O_acc"},
      {&Design::handoff, kOnChip, "no traffic for S, P and PV"},
      {&Design::preload, 3, "the deepest overlap"},
      {&Design::query_slots, 2, "the next task's Q loads early"},
      {&Design::kv_slots, towards(design.kv_slots, design.kv_slots + 1, workload.latent ? 5 : 4),
       "loads run a tile ahead"},
      {&Design::l0_slots, 2, "loads overlap products"},
      {&Design::l0c_slots, std::min(design.l0c_slots + 1, 4U), "both products double-buffered"},
      {&Design::score_slots, std::max(design.score_slots, 2U), "double-buffered"},
      {&Design::pv_slots, std::max(design.pv_slots, 2U), "double-buffered"},
      {&Design::outbox_slots, 2, "double-buffered"},
  };
}

const char* Step::obstacle(const Chip& chip, const Workload& workload, const Design& design) const {
  if (field == &Design::handoff && !chip.has_direct_paths()) return "this chip has no path from L0C to UB";
  if ((field == &Design::query_slots || field == &Design::kv_slots) &&
      design.query_slots + design.kv_slots == kEventIds) {
    return "Q, K and V use all event ids between MTE2 and MTE1";
  }
  if (field == &Design::preload && workload.latent && better >= design.kv_slots) {
    return "L1 has no slot for one more latent tile between C1 and C2";
  }
  if (field == &Design::slice_rows && better > 248) return "an instruction repeats at most 255 times";
  return nullptr;
}

std::optional<Design> Step::applied_to(const Chip& chip, const Workload& workload, Design design,
                                       uint32_t cores) const {
  if (design.*field == better || obstacle(chip, workload, design) != nullptr) return std::nullopt;
  const uint32_t in_flight = design.schedule().tiles_in_flight;
  design.*field = better;
  for (uint32_t* slots : {&design.p_slots, &design.state_slots, &design.rescale_slots}) {
    *slots += design.schedule().tiles_in_flight - in_flight;
  }
  design.cores_used = std::min<uint64_t>(cores, design.row_blocks(workload) * design.kv_splits);
  return design;
}

std::vector<Limit> find_limits(const KernelPlan& plan) {
  std::vector<Limit> limits;
  for (const Step& step : steps_of(plan.workload, plan.design)) {
    const auto same = [&](const Decision& decision) { return decision.field == step.field; };
    limits.push_back(limit_of(plan, *std::find_if(kDecisions.begin(), kDecisions.end(), same), step));
  }
  return limits;
}

}  // namespace fourstroke::ascend
