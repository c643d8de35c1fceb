// The planner's second half: it cuts the tilings of tiling.h into tasks. The rows and heads in a task and the number of
// workers change no bit, so they are free to chase balance.
#include "plan/cpu/plan.h"

#include "plan/cpu/balance.h"
#include "plan/cpu/costs.h"
#include "plan/cpu/tiling.h"
#include "plan/cpu/workspace.h"

namespace fourstroke::cpu {
namespace {

/// A task takes several splits if this many such tasks still fit into a worker's share.
constexpr double kSubtreesPerWorker = 10;
/// For so few workers, halving the tasks that end late is balance enough.
constexpr int kFewWorkers = 8;

class Planner {
 public:
  Planner(const Problem& problem, const Chip& chip, const Overrides& overrides)
      : problem_(problem), chip_(chip), forced_(read_overrides(overrides)), costs_(problem, chip) {}

  Plan finish() && {
    auto [arithmetic, tilings] = choose_tilings(problem_, chip_, forced_);
    plan_.chip = chip_;
    plan_.arithmetic = arithmetic;
    double nanoseconds = 0;
    for (const Tiling& tiling : tilings) nanoseconds += tiling.nanoseconds;
    const int workers = worthwhile_workers(nanoseconds, chip_.workers);

    double tasks = 0;
    for (Tiling& tiling : tilings) {
      if (workers > 1) shrink_tasks(tiling, nanoseconds / workers);
      gather_splits(tiling, workers > 1 ? nanoseconds / workers : kInfinity);
      tasks += count_tasks(tiling);
    }
    if (tasks > kMaxTasks)
      fail("the call needs ", tasks, " tasks; the limit is 2^24, so pass fewer sequences or queries");
    plan_.tasks.reserve(static_cast<std::size_t>(tasks));
    for (const Tiling& tiling : tilings) add_tasks(tiling);
    if (!problem_.indices)
      plan_.kv_bytes = costs_.keys_seen() * static_cast<double>(problem_.kv_heads * costs_.key_bytes());
    balance(plan_.tasks, workers,
            [this](const PlannedTask& task, Fit fit) { return fit.late ? halve(task) : std::nullopt; });
    plan_.workers = static_cast<int>(std::min<int64_t>(workers, std::ssize(plan_.tasks)));
    lay_out_workspace(problem_, plan_);
    return std::move(plan_);
  }

 private:
  [[nodiscard]] double count_tasks(const Tiling& tiling) const {
    const int64_t row_blocks =
        tiling.rows.size() / tiling.sharing_rows * ceil_div(tiling.sharing_rows, tiling.task_rows);
    return static_cast<double>(row_blocks) * static_cast<double>(ceil_div(problem_.kv_heads, tiling.task_heads) *
                                                                 ceil_div(tiling.splits, tiling.splits_per_task));
  }

  /// A task with fewer rows would take just as long.
  [[nodiscard]] int64_t fewest_rows(Kernel kernel) const {
    return kernel == Kernel::decode ? kBundleRows : chip_.panel_rows();
  }

  /// Halves the heads or rows of the sequence's tasks until several of them fit into a worker's `share` of the time.
  void shrink_tasks(Tiling& tiling, double share) const {
    // Small tasks have a price: fewer heads break up sequential reads, and each task of a few panels widens K and V
    // anew. In those cases a little imbalance costs less, so fewer tasks are wanted.
    const auto wanted_tasks = [&] {
      if (tiling.kernel == Kernel::decode) {
        return tiling.task_heads > 1 && chip_.workers > kFewWorkers ? kTasksPerWorker : kTasksPerWorker / 3;
      }
      const bool small = tiling.task_rows <= 2 * kFewPanels * chip_.panel_rows();
      return small && chip_.workers <= kFewWorkers ? kTasksPerWorker / 4 : kTasksPerWorker;
    };
    while (tiling.nanoseconds * wanted_tasks() > share * count_tasks(tiling)) {
      if (tiling.task_heads > 1 && !forced_.heads_per_task) {
        tiling.task_heads = ceil_div(tiling.task_heads, 2);
      } else if (tiling.task_rows > fewest_rows(tiling.kernel) && !forced_.block_q) {
        tiling.task_rows = round_up(tiling.task_rows / 2, fewest_rows(tiling.kernel));
      } else {
        return;
      }
    }
  }

  /// Gives each task as many splits as the balance allows. Workers then share only a few partial results each, however
  /// large the batch is.
  void gather_splits(Tiling& tiling, double share) const {
    if (tiling.splits == 1) return;
    const double per_key = tiling.nanoseconds * static_cast<double>(tiling.splits) / count_tasks(tiling) /
                           static_cast<double>(tiling.keys.size());
    const auto time_of_first = [&](int64_t splits) {
      return per_key * static_cast<double>(tiling.split_ends[std::min(splits, tiling.splits) - 1] - tiling.keys.begin);
    };
    while (tiling.splits_per_task < tiling.splits &&
           time_of_first(2 * tiling.splits_per_task) * kSubtreesPerWorker <= share) {
      tiling.splits_per_task *= 2;
    }
  }

  void add_tasks(const Tiling& tiling) {
    if (tiling.splits > 1) {
      plan_.split_borders.push_back(0);
      plan_.split_borders.insert(plan_.split_borders.end(), tiling.split_ends.begin(), tiling.split_ends.end());
    }
    for (int64_t head = 0; head < problem_.kv_heads; head += tiling.task_heads) {
      for (int64_t run = tiling.rows.begin; run < tiling.rows.end; run += tiling.sharing_rows) {
        for (int64_t row = run; row < run + tiling.sharing_rows; row += tiling.task_rows) {
          add_splits({.sequence = tiling.sequence,
                      .kv_heads = {head, std::min(head + tiling.task_heads, problem_.kv_heads)},
                      .rows = {row, std::min(row + tiling.task_rows, run + tiling.sharing_rows)},
                      .keys = {},
                      .block_kv = tiling.block_kv,
                      .tile_origin = tiling.tile_origin,
                      .kernel = tiling.kernel,
                      .bfloat16 = tiling.bfloat16,
                      .int16 = tiling.int16},
                     tiling);
        }
      }
    }
  }

  void add_splits(PlannedTask task, const Tiling& tiling) {
    const auto heads = static_cast<double>(task.kv_heads.size());
    if (tiling.splits > 1) add_split_rows(task, tiling);
    for (int64_t split = 0; split < tiling.splits; split += tiling.splits_per_task) {
      const int64_t end = split + tiling.splits_per_task;
      task.split = static_cast<int32_t>(split);
      task.keys = {task.keys.end, end < tiling.splits ? tiling.split_ends[end - 1] : tiling.keys.end};
      const double keys = estimate(task);
      plan_.tasks.push_back(task);
      plan_.flops += heads * costs_.flops(static_cast<double>(task.rows.size()), keys);
      if (problem_.indices) plan_.kv_bytes += heads * keys * static_cast<double>(costs_.key_bytes());
    }
  }

  void add_split_rows(PlannedTask& task, const Tiling& tiling) {
    const SplitRows rows{.kv_heads = task.kv_heads,
                         .rows = task.rows,
                         .splits = tiling.splits,
                         .splits_per_task = tiling.splits_per_task,
                         .borders = std::ssize(plan_.split_borders) - tiling.splits - 1,
                         .floats = task.kv_heads.size() * task.rows.size() * padded_stride(problem_.v_head_dim),
                         .offset = plan_.partial_floats,
                         .counters = plan_.split_counters};
    task.split_rows = static_cast<int32_t>(plan_.split_rows.size());
    plan_.split_rows.push_back(rows);
    if (rows.subtrees() == 1) return;
    plan_.partial_floats += rows.subtrees() * rows.floats;
    plan_.split_counters += 2 * rows.subtrees();
  }

  /// Sets the task's time, and returns the keys that its typical row sees.
  double estimate(PlannedTask& task) const {
    const double keys =
        costs_.typical_keys(problem_.sequences[task.sequence], queries_of(problem_, task.rows), task.keys);
    task.nanoseconds = static_cast<float>(static_cast<double>(task.kv_heads.size()) *
                                          costs_.task_nanoseconds(task.rows.size(), keys, task.bfloat16));
    return keys;
  }

  Halves<PlannedTask> halve(const PlannedTask& task) {
    Halves<PlannedTask> halves;
    if (task.kernel == Kernel::decode && !forced_.heads_per_task) halves = halves_of(task, &PlannedTask::kv_heads, 1);
    if (!halves && !forced_.block_q) halves = halves_of(task, &PlannedTask::rows, fewest_rows(task.kernel));
    if (!halves) return {};
    for (PlannedTask& half : *halves) estimate(half);
    return halves;
  }

  const Problem& problem_;
  const Chip& chip_;
  Forced forced_;
  Costs costs_;
  Plan plan_;
};

}  // namespace

Plan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  return Planner(problem, chip, overrides).finish();
}

}  // namespace fourstroke::cpu
