#include "plan/cuda/plan.h"

#include <cmath>

#include "core/visibility.h"
#include "plan/overrides.h"

namespace fourstroke::cuda {
namespace {

constexpr int kMostSplits = 128;
constexpr int kLeastKeysInSplit = 256;
// Assumptions of the estimate. None is measured.
constexpr double kLaunchUs = 4;
constexpr double kBandwidthShare = 0.85;
constexpr double kLoneBlockSlowdown = 1.3;     ///< No neighbour fills a block's waits.
constexpr double kMmaSyncShareFromSm90 = 0.6;  ///< The rest of the peak takes wgmma or its successors.

const KernelEntry& choose_kernel(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  if (const auto wanted = overrides.find("kernel"); wanted != overrides.end()) {
    std::string names;
    for (const KernelEntry& entry : kernels()) {
      names.append(names.empty() ? "" : ", ").append(entry.name);
      if (entry.name != wanted->second) continue;
      if (const std::string reason = refusal(problem, entry, chip); !reason.empty()) fail(reason);
      return entry;
    }
    fail("kernel is '", wanted->second, "'; expected one of: ", names);
  }
  // A packed batch may hide a prompt among its decode steps, and that costs more than padded rows do.
  const bool packed = problem.layout == Layout::thd;
  const int64_t mean_q_len =
      packed ? ceil_div(problem.q_tokens, std::max<int64_t>(problem.batch(), 1)) : problem.q_tokens;
  const Kernel unsuited = mean_q_len * problem.group <= (packed ? 16 : 32) ? Kernel::prefill : Kernel::decode;
  for (const KernelEntry& entry : kernels()) {
    if (!entry.on_request && entry.kernel != unsuited && refusal(problem, entry, chip).empty()) return entry;
  }
  fail("no CUDA kernel takes this call. ", limits(problem));
}

void override_tiling(const Overrides& overrides, Plan& plan) {
  Tiling& tiling = plan.tiling;
  for (const auto& [name, built] : {std::pair{"block_q", tiling.block_rows}, {"block_kv", tiling.block_keys}}) {
    if (const int64_t wanted = integer_override(overrides, name, 1, kMaxLength).value_or(built); wanted != built) {
      fail(name, " is ", wanted, "; at this width, kernel '", plan.entry->name, "' is built for ", built);
    }
  }
  const int64_t heads =
      integer_override(overrides, "heads_per_task", 1, tiling.heads_per_task).value_or(tiling.heads_per_task);
  if (tiling.heads_per_task % heads != 0) {
    fail("heads_per_task is ", heads, "; expected a divisor of the group that divides ", tiling.heads_per_task);
  }
  tiling.heads_per_task = static_cast<int>(heads);
}

/// The row blocks that have rows, before their keys are split.
struct Work {
  double blocks = 0, tiles = 0, pairs = 0;
  double keys = 0;      ///< That some row sees, in all KV heads.
  int64_t longest = 0;  ///< In tiles.
};

Work count_work(const Problem& problem, const Tiling& tiling) {
  // Planning happens on every call, so a long sequence is sampled.
  constexpr int64_t kSamples = 32;
  const int64_t heads = tiling.heads_per_task;
  const int64_t head_sets = problem.heads / heads;
  Work work;
  for (const Sequence& sequence : problem.sequences) {
    const int64_t rows = sequence.q_len * heads;
    const int64_t blocks = ceil_div(rows, tiling.block_rows);
    const int64_t samples = std::min(blocks, kSamples);
    const double weight = static_cast<double>(head_sets * blocks) / static_cast<double>(std::max<int64_t>(samples, 1));
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t first = (2 * sample + 1) * blocks / (2 * samples) * tiling.block_rows;
      const Range own = intersect({first, first + tiling.block_rows}, {0, rows});
      const Range queries{own.begin / heads, ceil_div(own.end, heads)};
      const int64_t tiles = ceil_div(seen_by_any(problem, sequence, queries).count(), tiling.block_keys);
      const int64_t ends =
          seen_by(problem, sequence, queries.begin).count() + seen_by(problem, sequence, queries.end - 1).count();
      work.blocks += weight;
      work.tiles += weight * static_cast<double>(tiles);
      work.pairs += weight * static_cast<double>(own.size() * ends) / 2;
      work.longest = std::max(work.longest, tiles);
    }
    if (rows > 0)
      work.keys += static_cast<double>(problem.kv_heads * seen_by_any(problem, sequence, {0, sequence.q_len}).count());
  }
  return work;
}

/// A roofline, and what the busiest SM adds to it.
class Timing {
 public:
  Timing(const Problem& problem, const Plan& plan) : plan_(plan), work_(count_work(problem, plan.tiling)) {
    const Chip& chip = plan.chip;
    const Tiling& tiling = plan.tiling;
    const bool latent = plan.entry->kernel == Kernel::latent;
    const auto widths = static_cast<double>(problem.head_dim + problem.v_head_dim);
    const int64_t key_bytes =
        problem.k_encoding.bytes(problem.head_dim) + (latent ? 0 : problem.v_encoding.bytes(problem.v_head_dim));
    const int64_t tokens = problem.q_tokens * (problem.layout == Layout::thd ? 1 : problem.batch());
    const bool at_full_rate = chip.architecture < 90 || plan.entry->kernel == Kernel::hopper;
    const double rate = chip.flops * tiling.peak_share * (at_full_rate ? 1 : kMmaSyncShareFromSm90);
    roofline_.flops = 2 * work_.pairs * widths;
    roofline_.bytes =
        work_.keys * static_cast<double>(key_bytes) + 2 * widths * static_cast<double>(tokens * problem.heads);
    const double tile_flops = 2.0 * tiling.block_rows * tiling.block_keys * (tiling.width + tiling.v_width);
    roofline_.compute_us = 1e6 * work_.tiles * tile_flops / rate;
    roofline_.memory_us = 1e6 * roofline_.bytes / (chip.bandwidth * kBandwidthShare);
  }

  [[nodiscard]] int64_t longest_tiles() const { return work_.longest; }

  /// `fill` is the share of their keys that sequences really have, all but the longest.
  [[nodiscard]] Estimate with(int64_t splits, double fill = 1) const {
    Estimate estimate = roofline_;
    estimate.total_us = splits > 1 ? 2 * kLaunchUs : kLaunchUs;
    const double whole_us = std::max(estimate.compute_us, estimate.memory_us);
    if (work_.tiles == 0) {
      estimate.total_us += whole_us;
      return estimate;
    }
    // In tiles: a task fills its ring, reads Q and writes a result, which is twice the size if partial, and read
    // again.
    const Tiling& tiling = plan_.tiling;
    const double overhead = 1 + (splits > 1 ? 1.5 : 0.5) * tiling.block_rows / tiling.block_keys;
    const double tasks = work_.blocks * static_cast<double>(splits);
    const double on_busiest = std::ceil(tasks / plan_.chip.sms) * (fill * work_.tiles / tasks + overhead);
    const double alone = (static_cast<double>(ceil_div(work_.longest, splits)) + overhead) *
                         (tiling.blocks_per_sm > 1 ? kLoneBlockSlowdown : 1);
    estimate.total_us += std::max(on_busiest, alone) * whole_us * plan_.chip.sms / work_.tiles;
    return estimate;
  }

 private:
  const Plan& plan_;
  Work work_;
  Estimate roofline_;
};

int64_t best_splits(const Problem& problem, const Plan& plan, const Timing& timing) {
  // Lengths on the device may well be ragged, and then the longest sequence decides unless it is split.
  const bool may_be_ragged = problem.batch() > 1 && (problem.lengths.kv_lens || problem.lengths.cu_seqlens_k);
  const auto cost = [&](int64_t splits) {
    return timing.with(splits).total_us + (may_be_ragged ? timing.with(splits, 0.25).total_us / 2 : 0);
  };
  const int64_t most = std::min<int64_t>(timing.longest_tiles() / plan.schedule.least_tiles, kMostSplits);
  // Past a few waves of blocks, more gain nothing and only grow the workspace.
  const int64_t most_tasks = 4 * plan.chip.sms * plan.blocks_per_sm;
  const int64_t whole_tasks = int64_t{plan.schedule.head_sets} * plan.schedule.row_blocks;
  int64_t best = 1;
  for (int64_t splits = 2; splits <= most && splits * whole_tasks <= most_tasks; ++splits) {
    if (cost(splits) < 0.98 * cost(best)) best = splits;
  }
  return best;
}

int counted(const char* what, double count) {
  constexpr int kMost = 1 << 30;
  if (count > kMost) fail("the call has ", count, " ", what, "; on CUDA, the limit is ", kMost);
  return static_cast<int>(count);
}

Schedule lay_out_tasks(const Problem& problem, const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  const bool packed = problem.layout == Layout::thd;
  const int64_t rows = problem.q_tokens * tiling.heads_per_task;
  const int64_t head_sets = problem.heads / tiling.heads_per_task * (packed ? 1 : problem.batch());
  const int64_t row_blocks =
      packed && rows > 0 ? rows / tiling.block_rows + problem.batch() + 2 : ceil_div(rows, tiling.block_rows);
  counted("rows for a KV head", static_cast<double>(rows + (packed ? (problem.batch() + 2) * tiling.block_rows : 0)));

  // Half of L2, since a far partition keeps its own copy of what its SMs read.
  const int64_t keys = problem.batch() > 0 ? problem.sequences[0].valid_keys.size() : 0;
  const int64_t head_bytes =
      keys * (problem.k_encoding.bytes(problem.head_dim) + problem.v_encoding.bytes(problem.v_head_dim));
  const int64_t fitting_heads = std::max<int64_t>(plan.chip.l2_bytes / 2 / std::max<int64_t>(head_bytes, 1), 1);
  const int64_t group_sets = problem.group / tiling.heads_per_task;
  const int64_t heads = std::max<int64_t>(head_sets / group_sets, 1);
  Schedule schedule{.block_rows = tiling.block_rows,
                    .block_keys = tiling.block_keys,
                    .heads_per_task = tiling.heads_per_task,
                    .head_sets = counted("heads in all its sequences", static_cast<double>(head_sets)),
                    .section_sets = static_cast<int>(ceil_div(heads, ceil_div(heads, fitting_heads)) * group_sets),
                    .row_blocks = static_cast<int>(row_blocks),
                    .least_tiles = static_cast<int>(ceil_div(kLeastKeysInSplit, tiling.block_keys))};
  schedule.partial_floats = static_cast<int>(round_up(problem.v_head_dim, 8) + 8);
  return schedule;
}

}  // namespace

Plan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  check_override_names(overrides, {"kernel", "block_q", "block_kv", "heads_per_task", "kv_splits"});
  if (chip.architecture < 80) fail(chip.name, " is sm_", chip.architecture, "; expected sm_80 or later");
  Plan plan;
  plan.chip = chip;
  plan.entry = &choose_kernel(problem, chip, overrides);
  plan.tiling = plan.entry->tiling(problem);
  override_tiling(overrides, plan);
  const Tiling& tiling = plan.tiling;
  plan.blocks_per_sm = std::min(tiling.blocks_per_sm, chip.shared_bytes / (tiling.shared_bytes + 1024));

  Schedule& schedule = plan.schedule = lay_out_tasks(problem, plan);
  const Timing timing(problem, plan);
  if (const auto splits = integer_override(overrides, "kv_splits", 1, tiling.can_split ? kMostSplits : 1)) {
    schedule.kv_splits = static_cast<int>(*splits);
    schedule.least_tiles = 1;
  } else if (tiling.can_split) {
    schedule.kv_splits = static_cast<int>(best_splits(problem, plan, timing));
  }
  schedule.tasks = counted("tasks", 1.0 * schedule.head_sets * schedule.row_blocks * schedule.kv_splits);
  plan.estimate = timing.with(schedule.kv_splits);

  std::size_t bytes = tiling.workspace_bytes;
  if (schedule.kv_splits > 1) {
    const int rows = counted("rows of partial results", 1.0 * schedule.tasks * tiling.block_rows);
    bytes += sizeof(float) * schedule.partial_floats * rows;
  }
  plan.workspace_bytes = bytes > 0 ? bytes + kWorkspaceAlignment - 1 : 0;
  return plan;
}

}  // namespace fourstroke::cuda
