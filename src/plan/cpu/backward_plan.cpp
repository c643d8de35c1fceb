#include "plan/cpu/backward_plan.h"

#include "core/visibility.h"
#include "plan/cpu/balance.h"
#include "plan/cpu/prefill_choices.h"
#include "plan/cpu/workspace.h"

namespace fourstroke::cpu {
namespace {

constexpr int kBlockKv = 64;
/// A block of rows should stay in L2: its dQ, and two copies each of its Q and dO.
constexpr int64_t kRowBlockBytes = 320 << 10;
/// Packing a row costs as much as this many keys. Every task of dK and dV packs all rows that see its keys.
constexpr double kBackwardRowKeys = 16;
/// So such a task can be halved at little cost if it has more keys than this.
constexpr int64_t kCheapKeys = 512;
/// With fewer keys than this, it would hardly get shorter.
constexpr int64_t kLeastKeys = 16;

/// The first of `queries` for which `holds` is true, by bisection. It must hold for all later ones too.
template <class Predicate>
int64_t first_query(Range queries, const Predicate& holds) {
  while (!queries.empty()) {
    const int64_t middle = queries.begin + queries.size() / 2;
    queries = holds(middle) ? Range{queries.begin, middle} : Range{middle + 1, queries.end};
  }
  return queries.begin;
}

/// How many of `keys` the average query sees, from a few samples. A narrow run of keys may concern only a narrow
/// run of queries, so that is found first.
double mean_keys(const Problem& problem, const Sequence& sequence, Range queries, Range keys) {
  constexpr int kSamples = 8;
  const auto sees_any = [&](int64_t begin, int64_t end) {
    return !seen_by_any(problem, sequence, {begin, end}).within(keys).empty();
  };
  const Range concerned{first_query(queries, [&](int64_t query) { return sees_any(queries.begin, query + 1); }),
                        first_query(queries, [&](int64_t query) { return !sees_any(query, queries.end); })};
  if (concerned.empty()) return 0;
  double sum = 0;
  for (int64_t sample = 1; sample < 2 * kSamples; sample += 2) {
    const VisibleKeys seen = seen_by(problem, sequence, concerned.begin + concerned.size() * sample / kSamples / 2);
    sum += static_cast<double>(seen.count_within(keys));
  }
  return (sum / kSamples + kBackwardRowKeys) * static_cast<double>(concerned.size()) /
         static_cast<double>(queries.size());
}

class BackwardPlanner {
 public:
  BackwardPlanner(const Problem& problem, const TableForm& d_mask, const Chip& chip)
      : problem_(problem), d_mask_(d_mask), chip_(chip) {}

  /// One task for each KV head of each sequence. That is the least work, five products, but may leave workers idle.
  /// Sequences or heads that add to the same elements of the mask's gradient stay together.
  [[nodiscard]] std::vector<PlannedBackwardTask> whole_heads() const {
    const int64_t sequences = d_mask_ && d_mask_.strides[0] == 0 ? problem_.batch() : 1;
    const int64_t heads = d_mask_ && d_mask_.strides[1] == 0 ? problem_.kv_heads : 1;
    std::vector<PlannedBackwardTask> tasks;
    for (int64_t first = 0; first < problem_.batch(); first += sequences) {
      PlannedBackwardTask task{{first, first + sequences}, {0, heads}, {}, {}};
      for (int64_t index = first; index < first + sequences; ++index) {
        task.rows = hull(task.rows, {0, problem_.sequences[index].q_len * problem_.group});
        task.keys = hull(task.keys, problem_.sequences[index].valid_keys);
      }
      task.keys.begin = round_down(task.keys.begin, kBlockKv);
      estimate(task);
      for (; task.kv_heads.begin < problem_.kv_heads; task.kv_heads = task.kv_heads.shifted(heads))
        tasks.push_back(task);
    }
    return tasks;
  }

  /// A whole head is first divided into a task for dQ and one for dK and dV. The first can then be halved by rows, and
  /// the second by keys.
  [[nodiscard]] Halves<PlannedBackwardTask> halve(const PlannedBackwardTask& task) const {
    Halves<PlannedBackwardTask> halves;
    if (task.dq && task.dkv) {
      halves = {task, task};
      (*halves)[0].dkv = (*halves)[1].dq = false;
    } else if (task.dkv) {
      halves = halves_of(task, &PlannedBackwardTask::keys, task.keys.size() > kBlockKv ? kBlockKv : kLeastKeys);
    } else if (!d_mask_) {
      halves = halves_of(task, &PlannedBackwardTask::rows, chip_.panel_rows());
    } else if (d_mask_.strides[2] != 0) {
      // The tasks of dQ also add to the mask's gradient, where the heads of one query may share a row.
      halves = halves_of(task, &PlannedBackwardTask::rows, round_up(chip_.panel_rows(), problem_.group));
    }
    if (!halves) return {};
    for (PlannedBackwardTask& half : *halves) estimate(half);
    return halves;
  }

 private:
  void estimate(PlannedBackwardTask& task) const {
    double pairs = 0;
    for (int64_t index = task.sequences.begin; index < task.sequences.end; ++index) {
      const Sequence& sequence = problem_.sequences[index];
      const Range rows = intersect(task.rows, {0, sequence.q_len * problem_.group});
      if (rows.empty()) continue;
      pairs += static_cast<double>(rows.size()) * mean_keys(problem_, sequence, queries_of(problem_, rows), task.keys);
    }
    // Both kinds of task compute S and dP.
    const int64_t head_dims =
        (problem_.head_dim + problem_.v_head_dim) * (task.dkv ? 2 : 1) + (task.dq ? problem_.head_dim : 0);
    task.nanoseconds =
        static_cast<float>(2 * pairs * static_cast<double>(head_dims * task.kv_heads.size()) / chip_.flops());
  }

  const Problem& problem_;
  const TableForm& d_mask_;
  Chip chip_;
};

void lay_out_scratch(const Problem& problem, BackwardPlan& plan) {
  int64_t keys = 0;
  for (const PlannedBackwardTask& task : plan.tasks) {
    for (int64_t index = task.sequences.begin; task.dkv && index < task.sequences.end; ++index) {
      keys = std::max(keys, intersect(task.keys, problem.sequences[index].valid_keys).size());
    }
  }
  const int64_t rows = plan.block_rows;
  const int64_t panel = plan.tiles.chip.panel_rows();
  const int64_t q_width = round_up(problem.head_dim, panel);
  const int64_t v_width = round_up(problem.v_head_dim, panel);
  const int64_t pairs = plan.tiles.arithmetic == Arithmetic::bfloat16 ? kBlockKv / 2 : 0;
  ScratchAllocator allocator;
  plan.tiles.scratch = {.queries = allocator.take(rows * q_width),
                        .keys = allocator.take(kBlockKv * padded_stride(problem.head_dim)),
                        .values = allocator.take(kBlockKv * padded_stride(problem.v_head_dim)),
                        .scores = allocator.take(panel * kBlockKv),
                        .packed_weights = allocator.take(panel * pairs),
                        .bias = allocator.take(panel * padded_stride(kMaxBlockKv)),
                        .tile_bias = allocator.take(tile_bias_floats(problem, plan.tiles.chip)),
                        .staged_rows = allocator.take(panel * padded_stride(std::max(q_width, v_width)))};
  plan.scratch = {.d_out = allocator.take(rows * v_width),
                  .dq = allocator.take(rows * q_width),
                  .q_columns = allocator.take(rows * q_width),
                  .d_out_columns = allocator.take(rows * v_width),
                  .row_state = allocator.take(3 * rows),
                  .panel_gradients = allocator.take(panel * kBlockKv),
                  .slopes = allocator.take(panel * kBlockKv),
                  .kept = allocator.take(panel * kBlockKv),
                  .unmodified = allocator.take(problem.features.has(Feature::score_mod) ? panel * kBlockKv : 0),
                  .weights = allocator.take(kBlockKv * padded_stride(rows)),
                  .d_scores = allocator.take(kBlockKv * padded_stride(rows)),
                  .dk = allocator.take(keys * q_width),
                  .dv = allocator.take(keys * v_width),
                  .key_columns = allocator.take(pairs * round_up(problem.head_dim, 32))};
  plan.tiles.scratch.bytes = allocator.used();
}

}  // namespace

bool BackwardPlan::takes_bfloat16(const Problem& problem, const Sequence& sequence) const {
  // With more rows than a panel the forward pass took them too, so the scores are those that its lse belongs to.
  return tiles.arithmetic == Arithmetic::bfloat16 && sequence.q_len * problem.group > tiles.chip.panel_rows() &&
         averages_roundings(problem, sequence);
}

BackwardPlan make_backward_plan(const Problem& problem, const TableForm& d_mask, const Chip& chip) {
  BackwardPlan plan;
  plan.tiles.chip = chip;
  plan.tiles.arithmetic = choose_prefill_arithmetic(problem, chip, std::nullopt);
  plan.tile_keys = kBlockKv;
  const int64_t row_bytes = 4 * (3 * problem.head_dim + 2 * problem.v_head_dim);
  plan.block_rows = std::clamp<int64_t>(round_down(kRowBlockBytes / row_bytes, 32), 32, kMaxTaskRows);

  const BackwardPlanner planner(problem, d_mask, chip);
  plan.tasks = planner.whole_heads();
  double nanoseconds = 0;
  for (const PlannedBackwardTask& task : plan.tasks) nanoseconds += task.nanoseconds;
  const int workers = worthwhile_workers(nanoseconds, chip.workers);
  balance(plan.tasks, workers, [&](const PlannedBackwardTask& task, Fit fit) {
    const bool cheap =
        task.dq != task.dkv && (task.dq ? task.rows.size() > plan.block_rows : task.keys.size() > kCheapKeys);
    return fit.late || (fit.large && cheap) ? planner.halve(task) : std::nullopt;
  });
  plan.tiles.workers = static_cast<int>(std::min<int64_t>(workers, std::ssize(plan.tasks)));
  lay_out_scratch(problem, plan);
  return plan;
}

}  // namespace fourstroke::cpu
