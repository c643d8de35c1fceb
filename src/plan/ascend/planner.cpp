#include "plan/ascend/planner.h"

#include <tuple>

namespace fourstroke::ascend {
namespace {

void choose(uint32_t& decision, uint64_t value) {
  if (decision == 0) decision = value;
}

/// The most, in whole fractals, that `bytes` hold of something that takes `bytes_each`.
uint32_t room_for(uint64_t bytes, uint64_t bytes_each) {
  return std::max<uint64_t>(kFractal, bytes / bytes_each / kFractal * kFractal);
}

/// What does not depend on the tile.
void choose_pipeline(const Chip& chip, const Workload& workload, Design& design) {
  choose(design.handoff, chip.has_direct_paths() ? kOnChip : kInGm);
  choose(design.stages, 2);
  choose(design.preload, 3);
  for (uint32_t* slots : {&design.query_slots, &design.l0_slots, &design.score_slots, &design.pv_slots})
    choose(*slots, 2);
  for (uint32_t* slots : {&design.p_slots, &design.state_slots, &design.rescale_slots}) {
    choose(*slots, design.schedule().tiles_in_flight);
  }
  choose(design.balance, workload.causal ? kZigzag : kRoundRobin);
}

void choose_cores(const Chip& chip, const Workload& workload, Design& design) {
  const uint64_t cores = design.cores_used != 0 ? design.cores_used : chip.cores;
  const uint64_t blocks = design.row_blocks(workload);
  const uint64_t splits =
      std::min<uint64_t>(cores / std::max<uint64_t>(blocks, 1), workload.longest_keys / kKeysPerSplit);
  choose(design.kv_splits, workload.longest_keys >= kSplitFromKeys && splits > 1 ? splits : 1);
  design.cores_used = std::min(cores, blocks * design.kv_splits);
}

/// K_BASE covers the whole width if it can, since each further pass through L0 costs a round of events.
void choose_cube_pieces(const Chip& chip, const Workload& workload, Design& design) {
  const uint64_t rows = design.padded_rows();
  const uint64_t operand_bytes = uint64_t{kElementBytes} * design.l0_slots;
  const uint32_t l0a_depth = room_for(chip.capacity(Memory::l0a), rows * operand_bytes);
  const uint32_t deepest = std::min(l0a_depth, std::max(workload.padded_dim(), design.block_kv));
  const uint32_t wanted = design.k_base != 0 ? design.k_base : std::min(deepest, std::max(workload.padded_dim(), 128U));
  const uint64_t l0c = chip.capacity(Memory::l0c);
  choose(design.n_base, std::min({std::max(workload.padded_v_dim(), design.block_kv),
                                  room_for(chip.capacity(Memory::l0b), wanted * operand_bytes),
                                  room_for(l0c, rows * 4 * (design.l0c_slots != 0 ? design.l0c_slots : 2))}));
  choose(design.k_base, std::min(deepest, room_for(chip.capacity(Memory::l0b), design.n_base * operand_bytes)));
  choose(design.l0c_slots, std::clamp<uint64_t>(l0c / (rows * design.n_base * 4), 1, 4));
}

/// Starts from V1 in one piece and the deepest L1 rotation, and gives way until it fits or nothing is left to give.
Footprint fit(const Chip& chip, const Workload& workload, const Design& pinned, Design& design) {
  design.chunk_rows = std::min(pinned.chunk_rows != 0 ? pinned.chunk_rows : 248, design.half_rows());
  choose(design.kv_slots, 4);
  for (;;) {
    const Footprint footprint = lay_out(chip, workload, design);
    const auto overflow = footprint.overflow(chip);
    if (overflow == Memory::ub && pinned.chunk_rows == 0 && design.chunk_rows > 8) {
      design.chunk_rows = pad(design.chunk_rows / 2, 8);
    } else if (overflow == Memory::l1 && pinned.kv_slots == 0 && design.kv_slots > 2) {
      --design.kv_slots;
    } else {
      return footprint;
    }
  }
}

struct Candidate {
  Design design;
  Footprint footprint;
  Roofline roofline;

  /// As many heads as are legal come first: K and V are read once for all of them. Then the estimate; among designs
  /// that memory holds back equally, the one that leaves the cores most slack.
  [[nodiscard]] auto rank() const {
    return std::tuple(-int64_t{design.heads_per_task}, roofline.estimated_us(),
                      std::max(roofline.cube_us, roofline.cross_core_us));
  }
};

class Search {
 public:
  Search(const Chip& chip, const Workload& workload, const Design& pinned)
      : chip_(chip), workload_(workload), pinned_(pinned) {}

  Candidate run() {
    Design design = pinned_;
    choose_pipeline(chip_, workload_, design);
    const uint32_t most_rows = room_for(chip_.capacity(Memory::l0a), uint64_t{kShallowestK} * kElementBytes * 2);
    Design previous;
    for (uint32_t rows = most_rows; rows > 0; rows -= kFractal) {
      Design shaped = design;
      choose(shaped.heads_per_task, std::clamp(rows / std::max(shaped.block_q, 1U), 1U, workload_.group));
      choose(shaped.block_q, std::max(1U, std::min(rows / shaped.heads_per_task, workload_.q_len)));
      if (shaped.m_eff() != previous.m_eff()) try_key_blocks(shaped);
      previous = shaped;
    }
    if (!best_) refuse();
    return *best_;
  }

 private:
  void try_key_blocks(Design design) {
    choose_cores(chip_, workload_, design);
    const uint32_t longest = pad(std::max(workload_.longest_keys, 1U), kLanes);
    for (const uint32_t keys : {1024U, 512U, 256U, 128U, 64U}) {
      if (keys > kLanes && (pinned_.block_kv != 0 || keys >= 2 * longest)) continue;
      for (const uint32_t o_acc : {kInUb, kInGm}) {
        Design candidate = design;
        choose(candidate.block_kv, keys);
        choose(candidate.o_acc, o_acc);
        if (consider(candidate)) break;  // Streaming only adds traffic.
      }
    }
  }

  bool consider(Design design) {
    choose_cube_pieces(chip_, workload_, design);
    const Footprint footprint = fit(chip_, workload_, pinned_, design);
    if (footprint.overflow(chip_)) {
      smallest_ = footprint;
      return false;
    }
    const Candidate candidate{design, footprint, estimate(chip_, workload_, design, footprint.used(Memory::gm))};
    if (!best_ || candidate.rank() < best_->rank()) best_ = candidate;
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
  std::optional<Candidate> best_;
  Footprint smallest_;  ///< Candidates come in falling size.
};

/// The tensors are dense on the device, in the caller's order of axes.
Strides dense_strides(Layout layout, uint64_t heads, uint64_t tokens, uint64_t width) {
  if (layout == Layout::bhsd) return {heads * tokens * width, tokens * width, width};
  return {heads * tokens * width, width, heads * width};
}

TilingData tiling_of(const Workload& workload, const Design& design, const BufferLayout& layout) {
  const uint64_t heads = uint64_t{workload.kv_heads} * workload.group;
  return {.batch = workload.batch,
          .kv_heads = workload.kv_heads,
          .group = workload.group,
          .q_len = workload.q_len,
          .head_dim = workload.head_dim,
          .v_head_dim = workload.v_head_dim,
          .scale = workload.scale,
          .q = dense_strides(workload.layout, heads, workload.q_len, workload.head_dim),
          .k = dense_strides(workload.layout, workload.kv_heads, workload.kv_capacity, workload.head_dim),
          .v = dense_strides(workload.layout, workload.kv_heads, workload.kv_capacity, workload.v_head_dim),
          .out = dense_strides(workload.layout, heads, workload.q_len, workload.v_head_dim),
          .lse = dense_strides(Layout::bhsd, heads, workload.q_len, 1),
          .block_q = design.block_q,
          .block_kv = design.block_kv,
          .heads_per_task = design.heads_per_task,
          .k_base = design.k_base,
          .n_base = design.n_base,
          .chunk_rows = design.chunk_rows,
          .score_stride = design.block_kv,
          .product_stride = workload.padded_v_dim(),
          .q_blocks = static_cast<uint32_t>(ceil_div(workload.q_len, design.block_q)),
          .head_blocks = static_cast<uint32_t>(ceil_div(workload.group, design.heads_per_task)),
          .kv_splits = design.kv_splits,
          .cores = design.cores_used,
          .tasks = design.row_blocks(workload) * design.kv_splits,
          .zigzag = design.balance == kZigzag,
          .schedule = design.schedule(),
          .layout = layout};
}

}  // namespace

KernelPlan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  if (const std::string reason = refusal(problem); !reason.empty()) fail(reason);
  const Workload workload(problem);
  const Design pinned = read_pinned(overrides, chip, workload);
  const auto [design, footprint, roofline] = Search(chip, workload, pinned).run();
  return {chip, workload, pinned, design, footprint, roofline, tiling_of(workload, design, footprint.layout)};
}

}  // namespace fourstroke::ascend
