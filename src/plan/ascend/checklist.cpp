#include "plan/ascend/checklist.h"

namespace fourstroke::ascend {
namespace {

using enum Basis;

/// The checks read the tiling data, as the kernel does, and not the decisions that it came from.
class Checklist {
 public:
  Checklist(const KernelPlan& plan, const std::vector<Limit>& limits)
      : plan_(plan),
        limits_(limits),
        tiling_(plan.tiling),
        layout_(tiling_.layout),
        schedule_(tiling_.schedule),
        in_flight_(schedule_.v2_lag - schedule_.v1_lag + (schedule_.v2_before_v1 ? 0 : 1)),
        rows_(tiling_.block_q * tiling_.heads_per_task) {}

  [[nodiscard]] std::vector<Check> invariants() const {
    const bool ordered =
        schedule_.v1_lag <= schedule_.c2_lag && schedule_.c2_lag + (schedule_.v2_before_v1 ? 1 : 0) <= schedule_.v2_lag;
    const uint32_t state = std::min(layout_.row_max.slots, layout_.row_sum.slots);
    const bool combines = layout_.partial_out.slots > 0 && layout_.combine_out.slots > 0;
    return {
        {"I1", "stroke order", ordering, ordered,
         concat("each turn runs ", stroke_order(schedule_), ", with a flag on each edge")},
        merged_heads("I2", "heads of a group share a task"),
        {"I3", "each task owns its state", computed, state >= in_flight_,
         concat(state, " slots of max and sum for up to ", in_flight_, " tasks in flight")},
        {"I4", "one task walks the keys, or a combine follows", computed, combines == (tiling_.kv_splits > 1),
         concat("kv_splits = ", tiling_.kv_splits, combines ? ", with" : ", without",
                " partial results and a combine")},
        scale_axes(plan_, "I5"),
    };
  }

  [[nodiscard]] std::vector<Check> pipeline() const {
    const bool streamed = layout_.accumulator.memory == Memory::gm;
    const uint32_t most_pending = std::max({layout_.scores.slots, layout_.products.slots, in_flight_});
    return {
        {"O1", "pipeline complete", computed, schedule_.c2_lag > 0 && schedule_.v2_lag + schedule_.v0_lead < kTileRing,
         concat(plan_.design.stages, " stages, PRELOAD_N = ", schedule_.c2_lag, "; a ring of ", kTileRing,
                " tiles covers the longest lag, ", schedule_.v2_lag + schedule_.v0_lead)},
        {"O2", "V1 spares what V2 still needs", computed, layout_.rescale.slots >= in_flight_,
         concat("V2 runs ", schedule_.v2_before_v1 ? "before" : "after", " V1; ", layout_.rescale.slots,
                " rescale slots for ", in_flight_, " tiles in flight")},
        {"O3", "no division in slot addressing", construction, true,
         concat("the tile ring is masked with ", kTileRing - 1, "; every other slot counter wraps by comparison")},
        {"O4", "flags, not barriers", ordering, layout_.scores.memory == Memory::gm || plan_.chip.has_direct_paths(),
         concat("both ends of every flag use mode ", plan_.chip.sync_mode())},
        {"O5", "O_acc in GM is fenced", streamed && most_tiles(plan_) > 1 ? ordering : computed,
         !streamed || layout_.accumulator_inbox.slots > 0,
         streamed
             ? concat("streamed through ", layout_.accumulator_inbox.slots, " UB slots, with MTE3_MTE2 between tiles")
             : "O_acc stays in UB"},
        {"O6", "barrier positions listed", barriers, true,
         concat("one as each core leaves a kernel: ", planned_barriers(tiling_), " on ", tiling_.cores, " AI cores")},
        {"O7", "flag ids and counts in range", ordering, most_pending <= 15,
         concat("ids 0 to ", int{kTaskTaken}, " of 0 to 10; at most ", most_pending, " of 15 sets pending")},
    };
  }

  [[nodiscard]] std::vector<Check> specialization() const {
    return {
        {"O13", "three tiers of specialization", construction, true,
         "the build fixes the architecture, templates fix the types and the hand-off, and the rest is read at run "
         "time"},
        {"O14", "dummy blocks", construction, true,
         "each kind of core runs the main loop with a dummy of the other's block"},
        merged_heads("O15", "heads merged along M"),
        sub_loop(plan_),
    };
  }

  [[nodiscard]] std::vector<Check> base() const {
    const uint32_t padded_rows = pad(rows_, tiling_.row_step);
    const uint64_t p_bytes =
        uint64_t{padded_rows} * tiling_.block_kv * plan_.workload.operand_bytes() * plan_.workload.planes();
    return {
        capacity(),
        {"2", "slots by meaning", computed, layout_.weights.slots >= in_flight_,
         concat(layout_.weights.slots, " P slots for ", in_flight_, " tiles in flight; S has ", layout_.scores.slots,
                " and PV ", layout_.products.slots, ", each with its own counter")},
        {"3", "cross-core timing", ordering, schedule_.v1_lag <= schedule_.c2_lag,
         "S and PV wait for a free slot, and every stroke waits only for strokes that come earlier in the loop"},
        {"4", "padding rows", computed, tiling_.slice_rows % kBlockFloats == 0,
         concat(rows_, " rows are padded with zeros to ", padded_rows, ", in slices of ", tiling_.slice_rows,
                "; padding is never stored")},
        {"5", "mask boundary", computed, tiling_.block_kv % kLanes == 0,
         concat("Bk = ", tiling_.block_kv, ", so lane masks start on a repeat; a row's maximum starts finite")},
        {"5b", "first tile and division", construction, true,
         "the first tile writes O_acc and reads no rescale factor; a row that sees nothing is not divided by its sum"},
        {"6", "operands go straight through the cube", computed, layout_.weights.slot_bytes == p_bytes,
         concat("P takes ", layout_.weights.slot_bytes, " bytes a slot, in V's type; ",
                layout_.widened.slots == 0 ? "the workspace holds no copy of V" : "V0 widens int8 codes once")},
        {"7", "strided output", all_written, true,
         "one strided copy for each head, by the strides of the caller's tensor"},
        {"8", "many rows with many tiles", rows_ > kFractal && most_tiles(plan_) > 1 ? accuracy : computed,
         layout_.results.slot_bytes >= 4 * padded_rows * tiling_.n_base,
         concat("L0C holds ", padded_rows, " rows by ", tiling_.n_base, "; a task has up to ", most_tiles(plan_),
                " tiles")},
        workspace_rows(),
        workspace_size(),
        optimum(),
    };
  }

 private:
  [[nodiscard]] Check merged_heads(const char* id, const char* title) const {
    const auto about_heads = [](const Limit& limit) { return limit.decision.field == &Design::heads_per_task; };
    const Limit& limit = *std::find_if(limits_.begin(), limits_.end(), about_heads);
    return {id, title, computed, limit.bound != Bound::caller && limit.bound != Bound::nothing,
            concat(tiling_.heads_per_task, " of ", tiling_.group, " heads a task (", limit.reason, ")")};
  }

  [[nodiscard]] Check capacity() const {
    Check check{"1", "capacity", computed, true, ""};
    for (const Memory memory : kLocalMemories) {
      uint64_t end = 0;
      for (const auto& [name, field] : attention_buffers()) {
        const Buffer& buffer = layout_.*field;
        if (buffer.memory == memory) end = std::max(end, buffer.offset + uint64_t{buffer.slots} * buffer.slot_bytes);
      }
      check.ok = check.ok && end <= plan_.chip.capacity(memory);
      check.detail +=
          concat(check.detail.empty() ? "" : ", ", name_of(memory), " ", end, " of ", plan_.chip.capacity(memory));
    }
    return check;
  }

  [[nodiscard]] Check workspace_rows() const {
    const bool aligned = tiling_.score_stride % kFractal == 0 && tiling_.score_stride >= tiling_.block_kv &&
                         tiling_.product_stride % kBlockFloats == 0 && tiling_.product_stride >= tiling_.padded_v_dim;
    return {"9", "workspace slots rotate, with aligned rows", computed, aligned,
            concat("no segment grows with the keys; rows lie ", tiling_.score_stride, " (S, P) and ",
                   tiling_.product_stride, " (PV) elements apart")};
  }

  [[nodiscard]] Check workspace_size() const {
    uint64_t per_core = 0;
    for (const Buffer* buffer :
         {&layout_.scores, &layout_.weights, &layout_.products, &layout_.accumulator, &layout_.widened}) {
      if (buffer->memory == Memory::gm) per_core += uint64_t{buffer->slots} * buffer->slot_bytes;
    }
    const uint64_t slots = per_core * tiling_.cores, total = plan_.workspace_bytes();
    return {"9b", "workspace sized by the cores used", computed, tiling_.cores <= tiling_.tasks && slots <= total,
            concat(per_core, " bytes x ", tiling_.cores, " cores, and ", total - slots,
                   " for partial results, scales and tickets")};
  }

  [[nodiscard]] Check optimum() const {
    Check check{"10", "every shortfall names its bound", computed, true, ""};
    for (const Limit& limit : limits_) {
      if (limit.bound == Bound::optimum) continue;
      check.ok = check.ok && limit.bound != Bound::nothing;
      check.detail += concat(check.detail.empty() ? "" : "; ", limit.decision.name, " (", limit.reason, ")");
    }
    if (check.detail.empty()) check.detail = "every decision is at its optimum";
    return check;
  }

  const KernelPlan& plan_;
  const std::vector<Limit>& limits_;
  const TilingData& tiling_;
  const BufferLayout& layout_;
  const Schedule& schedule_;
  uint32_t in_flight_, rows_;
};

}  // namespace

std::vector<Check> run_checklist(const KernelPlan& plan, const std::vector<Limit>& limits, const Evidence& evidence) {
  const Checklist checklist(plan, limits);
  std::vector<Check> checks;
  for (const auto& part : {checklist.invariants(), checklist.pipeline(), checklist.specialization(), checklist.base(),
                           variant_checks(plan)}) {
    checks.insert(checks.end(), part.begin(), part.end());
  }
  for (Check& check : checks) {
    if (!check.needs_run()) continue;
    check.ok = check.ok && std::count(evidence.refuted.begin(), evidence.refuted.end(), check.basis) == 0;
    check.shown = evidence.whole && check.ok;
  }
  return checks;
}

const char* Check::basis_text() const {
  if (basis <= construction) return basis == computed ? "computed" : "by construction";
  return shown ? "shown by simulation" : "not yet shown";
}

std::string stroke_order(const Schedule& schedule) {
  const auto stroke = [](const char* name, uint32_t lag) {
    return lag == 0 ? concat(", ", name, "(j)") : concat(", ", name, "(j-", lag, ")");
  };
  const std::string v1_c2 = stroke("V1", schedule.v1_lag) + stroke("C2", schedule.c2_lag);
  const std::string v2 = stroke("V2", schedule.v2_lag);
  return "C1(j)" + (schedule.v2_before_v1 ? v2 + v1_c2 : v1_c2 + v2);
}

uint64_t most_tiles(const KernelPlan& plan) {
  return blocks_of(blocks_of(plan.workload.longest_keys, plan.tiling.block_kv), plan.tiling.kv_splits);
}

uint64_t planned_barriers(const TilingData& tiling) {
  return uint64_t{tiling.cores} *
         (1 + kVectorCores * (1 + (needs_preparing(tiling) ? 1 : 0) + (tiling.kv_splits > 1 ? 1 : 0)));
}

}  // namespace fourstroke::ascend
