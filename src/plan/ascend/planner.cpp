#include "plan/ascend/planner.h"

#include <cmath>
#include <deque>

#include "plan/ascend/limits.h"

namespace fourstroke::ascend {
namespace {

void choose(uint32_t& decision, uint64_t value) {
  if (decision == 0) decision = value;
}

/// The most, in whole steps, that `bytes` hold of something that takes `bytes_each`.
uint32_t room_for(uint64_t bytes, uint64_t bytes_each, uint32_t step = kFractal) {
  return std::max<uint64_t>(step, bytes / bytes_each / step * step);
}

/// What does not depend on the tile.
void choose_pipeline(const Chip& chip, const Workload& workload, Design& design) {
  choose(design.handoff, chip.has_direct_paths() ? kOnChip : kInGm);
  // The vendor supports SoftmaxFlashV2 only in kernels that have a TPipe, and this one lays out its own memory.
  choose(design.softmax, kBasicCalls);
  choose(design.vector_cores, kVectorCores);
  choose(design.stages, 2);
  choose(design.l0_slots, 2);
  choose(design.balance, workload.edges() > 0 ? kZigzag : kRoundRobin);
}

/// The splits that leave the busiest core the fewest keys, if each split costs as much as some more.
uint32_t splits_to_fill(uint32_t cores, const Workload& workload, const Design& design) {
  constexpr int64_t kKeysForASplit = 256;
  const auto blocks = static_cast<int64_t>(live_row_blocks(workload, design));
  if (workload.longest_keys < kSplitFromKeys || blocks > 4 * int64_t{cores}) return 1;
  const auto keys_with = [&](uint32_t splits) {
    return ceil_div(blocks * splits, cores) * (workload.longest_keys / splits + kKeysForASplit);
  };
  uint32_t best = 1;
  for (uint32_t splits = 2; splits <= std::min(cores, workload.longest_keys / kKeysPerSplit); ++splits) {
    if (keys_with(splits) < keys_with(best)) best = splits;
  }
  return best;
}

/// K_BASE covers the whole width if it can, since each further pass through L0 costs a round of events. Beyond 256 that
/// would leave L0B room for only a sliver of the columns.
void choose_cube_pieces(const Chip& chip, const Workload& workload, Design& design) {
  const uint64_t rows = design.padded_rows();
  const uint64_t operand_bytes = uint64_t{workload.operand_bytes()} * design.l0_slots;
  const uint32_t depth_step = workload.depth_step(), width_step = kBlockBytes / workload.operand_bytes();
  const uint32_t l0a_depth = room_for(chip.capacity(Memory::l0a), rows * operand_bytes, depth_step);
  const uint32_t deepest = std::min(l0a_depth, std::max(workload.padded_dim(), design.block_kv));
  const uint32_t wanted =
      design.k_base != 0 ? design.k_base
                         : std::min(deepest, workload.padded_dim() > 256 ? 128 : std::max(workload.padded_dim(), 128U));
  const uint64_t l0c = chip.capacity(Memory::l0c);
  choose(design.n_base,
         std::min({std::max(workload.padded_v_dim(), design.block_kv),
                   room_for(chip.capacity(Memory::l0b), wanted * operand_bytes, width_step),
                   room_for(l0c, rows * 4 * (design.l0c_slots != 0 ? design.l0c_slots : 2), width_step)}));
  choose(design.k_base,
         std::min(deepest, room_for(chip.capacity(Memory::l0b), design.n_base * operand_bytes, depth_step)));
  choose(design.l0c_slots, std::clamp<uint64_t>(l0c / (rows * design.n_base * 4), 1, 4));
}

/// Takes the first of the decisions that is free and above its floor down by one. False if there is none.
bool give_way(const Design& pinned, Design& design,
              std::initializer_list<std::pair<uint32_t Design::*, uint32_t>> floors) {
  for (const auto& [field, floor] : floors) {
    if (pinned.*field != 0 || design.*field <= floor) continue;
    --(design.*field);
    return true;
  }
  return false;
}

/// Starts from V1 in one slice and the deepest rotations, and gives way until it fits or nothing is left to give.
Footprint fit(const Chip& chip, const Workload& workload, const Design& pinned, Design& design) {
  design.slice_rows = std::min(pinned.slice_rows != 0 ? pinned.slice_rows : 240, design.core_rows());
  // A latent tile stays in L1 from C1 to C2, so its rotation is the deeper one, and bounds the pipeline.
  choose(design.query_slots, pinned.kv_slots > 4 || (workload.latent && pinned.kv_slots == 0) ? 1 : 2);
  choose(design.kv_slots, std::min(kEventIds - design.query_slots, workload.latent ? 5U : 4U));
  const uint32_t slice_step = design.row_step / kVectorCores;
  for (bool first = true;; first = false) {
    design.preload = pinned.preload != 0 ? pinned.preload
                     : workload.latent   ? std::clamp(design.kv_slots, 3U, 5U) - 2
                                         : 3;
    for (const auto field : {&Design::p_slots, &Design::state_slots, &Design::rescale_slots}) {
      design.*field = pinned.*field != 0 ? pinned.*field : design.schedule().tiles_in_flight;
    }
    const Footprint footprint = lay_out(chip, workload, design);
    const auto overflow = footprint.overflow(chip);
    const uint32_t least_slots = workload.latent ? std::max(pinned.preload + 1, 2U) : design.handoff == kInGm ? 1 : 2;
    if (overflow == Memory::ub && pinned.slice_rows == 0 && design.slice_rows > slice_step) {
      if (first) {
        Design least_slices = design;
        least_slices.slice_rows = slice_step;
        if (const Footprint leanest = lay_out(chip, workload, least_slices); leanest.overflow(chip) == Memory::ub)
          return leanest;
      }
      // One more slice, or the next size down.
      const auto slices = static_cast<uint32_t>(ceil_div(design.core_rows(), design.slice_rows));
      design.slice_rows =
          std::min(design.slice_rows - slice_step, pad(ceil_div(design.core_rows(), slices + 1), slice_step));
    } else if (overflow != Memory::l1 ||
               !give_way(pinned, design,
                         {{&Design::kv_slots, 3}, {&Design::query_slots, 1}, {&Design::kv_slots, least_slots}})) {
      return footprint;
    }
  }
}

struct Candidate {
  Design design;
  Footprint footprint;
  Roofline roofline;

  /// As many heads as are legal come first, unless that costs time: K and V are read once for all of them. Among
  /// designs that memory holds back equally, the one that leaves the cores most slack.
  [[nodiscard]] double rank() const {
    const double slack = std::max({roofline.cube_us, roofline.cross_core_us, roofline.waits_us});
    return (roofline.estimated_us() + slack / 32) * (1 - std::log2(design.heads_per_task) / 64);
  }
};

class Search {
 public:
  Search(const Chip& chip, const Workload& workload, const Design& pinned)
      : chip_(chip),
        workload_(workload),
        pinned_(pinned),
        cores_(pinned.cores_used != 0 ? pinned.cores_used : chip.cores) {}

  Candidate run() {
    Design design = pinned_;
    choose_pipeline(chip_, workload_, design);
    try_tiles(design);
    if (!best_) refuse();
    // Where filling the pipeline takes much of the time, narrow base blocks may make another tile the best.
    if (pinned_.n_base == 0 && pinned_.l0c_slots == 0 &&
        best_->roofline.fixed_us - kLaunchUs > best_->roofline.estimated_us() / 4) {
      design.n_base = kLanes;
      try_tiles(design);
    }
    try_splits();
    refine(best_->design);
    climb(*best_);
    return *best_;
  }

 private:
  void try_tiles(const Design& design) {
    const uint32_t most_rows = room_for(chip_.capacity(Memory::l0a), uint64_t{kShallowestK} * kElementBytes * 2);
    Design previous;
    for (uint32_t rows = most_rows; rows > 0; rows -= design.row_step) {
      Design shaped = design;
      const uint32_t most_heads = std::clamp(rows / std::max(shaped.block_q, 1U), 1U, workload_.group);
      // As few passes over K and V as these rows allow, and those of even size, up to a whole fractal.
      const auto even = static_cast<uint32_t>(ceil_div(workload_.group, ceil_div(workload_.group, most_heads)));
      choose(shaped.heads_per_task, std::min(most_heads, even > kFractal ? pad(even, kFractal) : even));
      choose(shaped.block_q, std::max(1U, std::min(rows / shaped.heads_per_task, workload_.q_len)));
      if (shaped.m_eff() != previous.m_eff()) try_key_blocks(shaped);
      previous = shaped;
    }
  }

  void try_key_blocks(Design design) {
    choose(design.kv_splits, splits_to_fill(cores_, workload_, design));
    const uint32_t longest = pad(std::max(workload_.longest_keys, 1U), kLanes);
    double least_rank = kInfinity;
    for (const uint32_t keys : {1024U, 768U, 512U, 384U, 320U, 256U, 192U, 128U, 64U}) {
      if (keys > kLanes && (pinned_.block_kv != 0 || keys >= 2 * longest)) continue;
      if (keys > kMxSlice && workload_.numbers == Numbers::mxfp8) continue;
      Design tiled = design;
      choose(tiled.block_kv, keys);
      latest_rank_ = kInfinity;
      try_placements(tiled);
      // Past the best length, shorter tiles only lose more.
      if (latest_rank_ > 1.1 * least_rank) break;
      least_rank = std::min(least_rank, latest_rank_);
    }
  }

  /// From the roomiest use of UB to the leanest. One that needs no slices and fills no L1 leaves little to gain.
  void try_placements(const Design& design) {
    struct Placement {
      uint32_t score_slots, pv_slots, outbox_slots, o_acc;
      uint32_t preload = 0;  ///< 0: as deep as fits.
      uint32_t stages = 0;
    };
    const uint32_t tile = workload_.planes();
    const Placement on_chip[] = {{2, 2 * tile, 2, kInUb}, {2, 2 * tile, 1, kInUb},   {2, 2 * tile, 1, kInUb, 2},
                                 {2, tile, 1, kInUb, 2},  {2, tile, 1, kInUb, 2, 3}, {2, 1, 2, kInGm},
                                 {1, 1, 1, kInGm}};
    const Placement in_gm[] = {{4, 4, 2, kInUb}, {4, 4, 1, kInUb}, {4, 4, 2, kInGm}, {4, 4, 1, kInGm}};
    for (const Placement& placement : design.handoff == kOnChip ? std::span<const Placement>(on_chip) : in_gm) {
      Design placed = design, held = pinned_;
      choose(placed.score_slots, placement.score_slots);
      choose(placed.pv_slots, placement.pv_slots);
      choose(placed.outbox_slots, placement.outbox_slots);
      choose(placed.o_acc, placement.o_acc);
      if (pinned_.stages == 0 && placement.stages != 0) placed.stages = placement.stages;
      choose(held.preload, placement.preload);
      choose_cube_pieces(chip_, workload_, placed);
      if (consider(placed, held) && placed.slice_rows == placed.core_rows() &&
          placed.query_slots + placed.kv_slots == kEventIds)
        return;
    }
  }

  void try_splits() {
    if (pinned_.kv_splits != 0 || workload_.longest_keys < kSplitFromKeys) return;
    const uint32_t most = std::min(2 * cores_, workload_.longest_keys / kKeysPerSplit);
    for (uint32_t splits = 1; splits <= most; splits += 1 + splits / 8)
      try_instead(&Design::kv_splits, splits, kLeastGain);
  }

  /// Changes one decision of the best design at a time, for as long as that gains.
  void refine(const Design& best) {
    for (double before = kInfinity; best_rank_ < before;) {
      before = best_rank_;
      const uint32_t tokens = std::max(1U, best.row_step / best.heads_per_task), block_q = best.block_q,
                     block_kv = best.block_kv;
      if (block_q > tokens) try_instead(&Design::block_q, block_q - tokens);
      if (block_q < workload_.q_len) try_instead(&Design::block_q, std::min(block_q + tokens, workload_.q_len));
      if (block_kv > kLanes) try_instead(&Design::block_kv, block_kv - kLanes);
      if (block_kv < std::min(workload_.longest_keys, workload_.numbers == Numbers::mxfp8 ? kMxSlice : 1024))
        try_instead(&Design::block_kv, block_kv + kLanes);
      // Shallow base blocks are wide, so the left side is loaded less often.
      for (const uint32_t depth : {48U, 64U, 128U})
        try_instead(&Design::k_base, pad(depth, workload_.depth_step()), kLeastGain / 2);
      // Narrow ones let the first result leave L0C early, if that may have a slot for each.
      for (const uint32_t columns : {64U, 32U}) {
        if (pinned_.l0c_slots == 0) try_instead(&Design::n_base, columns, kLeastGain / 2);
      }
      // Three stages, or a shallower pipeline, need one slot less for P, which may leave L1 one more for K and V.
      try_instead(&Design::stages, 3, kLeastGain);
      try_instead(&Design::preload, 2, kLeastGain / 2);
      try_instead(&Design::outbox_slots, 1, kLeastGain / 2);
      try_instead(&Design::balance, kRoundRobin, kLeastGain);
      if (chip_.has_scalar_atomics()) try_instead(&Design::balance, kDynamic, kLeastGain);
      try_instead(&Design::vector_cores, 1, kLeastGain);
    }
  }

  /// Fits the base blocks and the rotations anew around the changed decision.
  void try_instead(uint32_t Design::*field, uint32_t value, double margin = 0) {
    if (pinned_.*field != 0 || best_->design.*field == value) return;
    Design design = best_->design, held = pinned_;
    for (const auto free : {&Design::n_base, &Design::l0c_slots, &Design::query_slots, &Design::kv_slots})
      design.*free = pinned_.*free;
    if (field == &Design::block_q || field == &Design::block_kv || field == &Design::n_base)
      design.k_base = pinned_.k_base;
    design.*field = value;
    if (design.preload < 3 && (field == &Design::preload || !workload_.latent)) held.preload = design.preload;
    choose_cube_pieces(chip_, workload_, design);
    consider(design, held, margin);
  }

  /// Takes each decision up by a step while that gains.
  void climb(const Candidate& best) {
    for (bool gained = true; gained;) {
      gained = false;
      for (const Step& step : steps_of(workload_, best.design)) {
        if (pinned_.*step.field != 0) continue;
        const std::optional<Design> design = step.applied_to(chip_, workload_, best.design, cores_);
        if (!design) continue;
        const Footprint footprint = lay_out(chip_, workload_, *design);
        if (footprint.overflow(chip_)) continue;
        const Roofline roofline = estimate(chip_, workload_, *design, footprint.used(Memory::gm));
        if (roofline.estimated_us() >= (1 - kResolution) * best.roofline.estimated_us()) continue;
        best_ = {*design, footprint, roofline};
        gained = true;
        break;
      }
    }
  }

  /// Whether it fits with the decisions that are `held`. It replaces the best so far if it gains more than `margin`.
  bool consider(Design& design, const Design& held, double margin = 0) {
    design.cores_used = std::min<uint64_t>(cores_, design.row_blocks(workload_) * design.kv_splits);
    const Footprint footprint = fit(chip_, workload_, held, design);
    if (footprint.overflow(chip_)) {
      smallest_ = footprint;
      return false;
    }
    const Candidate candidate{design, footprint, estimate(chip_, workload_, design, footprint.used(Memory::gm))};
    const double rank = candidate.rank();
    latest_rank_ = std::min(latest_rank_, rank);
    if (!best_ || rank < (1 - margin) * best_rank_) best_ = candidate, best_rank_ = rank;
    return true;
  }

  [[noreturn]] void refuse() const {
    const Memory memory = smallest_.overflow(chip_).value_or(Memory::ub);
    fail("these decisions do not fit the ", chip_.name,
         ", even with the smallest tile that they allow: ", describe_overflow(chip_, smallest_, memory), " (",
         list_buffers(smallest_.layout, memory), ")");
  }

  const Chip& chip_;
  const Workload& workload_;
  const Design& pinned_;
  uint32_t cores_;
  std::optional<Candidate> best_;
  double best_rank_ = 0;
  double latest_rank_ = 0;  ///< The best of the latest tile.
  Footprint smallest_;      ///< Candidates come in falling size.
};

}  // namespace

KernelPlan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  kFeatures.check(problem.features, "the Ascend kernel");
  if (const std::string reason = limits(problem, chip); !reason.empty()) fail(reason);
  const Workload workload = summarize(problem);
  const Design pinned = read_pinned(overrides, chip, workload);

  // The search can take milliseconds, and attention() plans anew for each layer of a model.
  constexpr size_t kRemembered = 8;
  thread_local std::deque<KernelPlan> latest;
  for (const KernelPlan& plan : latest) {
    if (plan.chip.name == chip.name && plan.chip.cores == chip.cores && plan.workload == workload &&
        plan.pinned == pinned)
      return plan;
  }
  const auto [design, footprint, roofline] = Search(chip, workload, pinned).run();
  if (latest.size() == kRemembered) latest.pop_back();
  return latest.emplace_front(
      KernelPlan{chip, workload, pinned, design, footprint, roofline, tiling_of(workload, design, footprint)});
}

}  // namespace fourstroke::ascend
