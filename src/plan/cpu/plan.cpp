// Two kinds of decision are kept apart here. Those that change rounding (kernel, tiles, splits) look at one sequence
// alone, so that its bits never depend on the batch or the threads. Those that do not (rows and heads in a task,
// workers) are free to chase balance.
#include "plan/cpu/plan.h"

#include "core/visibility.h"
#include "plan/cpu/balance.h"
#include "plan/cpu/decode_choices.h"
#include "plan/cpu/prefill_choices.h"
#include "plan/cpu/splits.h"
#include "plan/cpu/workspace.h"
#include "plan/overrides.h"

namespace fourstroke::cpu {
namespace {

/// Q and O of a prefill task may take this much, so that they share a small L2 with one tile.
constexpr int64_t kSmallL2 = 512 << 10;
constexpr int64_t kTaskStateBytes = 288 << 10;
/// Beyond this head_dim + v_head_dim, a tile of the largest size would crowd them out.
constexpr int64_t kWideRow = 512;
/// A decode task takes neighbouring KV heads until it reads this many consecutive bytes of each token.
constexpr int64_t kHeadRunBytes = 32768;

/// With one KV head, as in MLA, the decode kernel takes at least this many rows of a long sequence.
constexpr int64_t kLoneHeadRows = 16;
/// A sequence with fewer keys is too little work for many cores, or for a second kernel.
constexpr int64_t kLongKeys = 1024;
/// When keys are split, a prefill task is taken to need this many rows, the largest panel of any instruction set.
constexpr int64_t kLargestPanel = 32;
/// A task takes several splits if this many such tasks still fit into a worker's share.
constexpr double kSubtreesPerWorker = 10;

/// For so few workers, halving the tasks that end late is balance enough.
constexpr int kFewWorkers = 8;
/// Packing and writing a row costs as much as this many keys.
constexpr double kRowOverheadKeys = 12;
constexpr double kMaxTasks = 1 << 24;

struct Forced {
  std::optional<Kernel> kernel;
  std::optional<int64_t> block_q, block_kv, heads_per_task, kv_splits;
  std::optional<Arithmetic> arithmetic{};
  std::optional<bool> int16{};
};

Forced read_overrides(const Overrides& overrides) {
  if (overrides.empty()) return {};
  check_override_names(overrides, {"kernel", "arithmetic", "block_q", "block_kv", "heads_per_task", "kv_splits"});
  Forced forced{{},
                integer_override(overrides, "block_q", 1, kMaxTaskRows),
                integer_override(overrides, "block_kv", 16, kMaxBlockKv),
                integer_override(overrides, "heads_per_task", 1, kMaxTaskRows),
                integer_override(overrides, "kv_splits", 1, 1024)};
  if (const auto kernel = choice_override(overrides, "kernel", {"few_rows", "many_rows"})) {
    forced.kernel = *kernel == "few_rows" ? Kernel::decode : Kernel::prefill;
  }
  if (const auto arithmetic = choice_override(overrides, "arithmetic", {"float32", "bfloat16", "int16"})) {
    forced.int16 = *arithmetic == "int16";
    if (*arithmetic != "int16")
      forced.arithmetic = *arithmetic == "float32" ? Arithmetic::float32 : Arithmetic::bfloat16;
  }
  if (forced.block_kv && *forced.block_kv % 16 != 0)
    fail("block_kv is ", *forced.block_kv, "; expected a multiple of 16");
  return forced;
}

/// How some rows of one sequence are divided into tasks. Nearly always, those are all its rows.
struct Tiling {
  int64_t sequence = 0;
  Range rows;
  Kernel kernel = Kernel::prefill;
  bool bfloat16 = false, int16 = false;
  int32_t block_kv = 0;
  int64_t sharing_rows = 0;  ///< Rows that may share a task: all, or one token's if each has its own indices.
  int64_t task_rows = 0, task_heads = 1;
  Range keys;            ///< What the splits divide. Earlier keys that keep_first adds go to the first split.
  SplitEnds split_ends;  ///< Empty if the keys are not split.
  int64_t splits = 1, splits_per_task = 1;
  double nanoseconds = 0;
};

class Planner {
 public:
  Planner(const Problem& problem, const Chip& chip, const Overrides& overrides)
      : problem_(problem),
        chip_(chip),
        forced_(read_overrides(overrides)),
        int16_(decodes_in_int16(problem, chip, forced_.int16)) {
    plan_.chip = chip;
    plan_.arithmetic = choose_prefill_arithmetic(problem, chip, forced_.arithmetic);
    if (plan_.arithmetic == Arithmetic::mxfp8 && forced_.block_kv) {
      check_between("block_kv, with q, k and v in mxfp8,", *forced_.block_kv, kScaleBlock, kScaleBlock);
    }
  }

  Plan finish() && {
    std::vector<Tiling> tilings;
    tilings.reserve(problem_.sequences.size());
    for (int64_t index = 0; index < problem_.batch(); ++index) add_tilings(index, tilings);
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
    if (!problem_.indices) plan_.kv_bytes = keys_seen() * static_cast<double>(problem_.kv_heads * key_bytes());
    balance(plan_.tasks, workers,
            [this](const PlannedTask& task, Fit fit) { return fit.late ? halve(task) : std::nullopt; });
    plan_.workers = static_cast<int>(std::min<int64_t>(workers, std::ssize(plan_.tasks)));
    lay_out_workspace(problem_, plan_);
    return std::move(plan_);
  }

 private:
  [[nodiscard]] int64_t head_dims() const { return problem_.head_dim + problem_.v_head_dim; }
  [[nodiscard]] int64_t key_bytes() const {
    return problem_.k_encoding.bytes(problem_.head_dim) +
           (problem_.v_is_view_of_k ? 0 : problem_.v_encoding.bytes(problem_.v_head_dim));
  }
  [[nodiscard]] double flops(double rows, double keys) const {
    return 2 * rows * keys * static_cast<double>(head_dims());
  }

  [[nodiscard]] double task_nanoseconds(int64_t rows, double keys, bool bfloat16) const {
    const double rate = chip_.flops() * (bfloat16 ? chip_.bfloat16_gain : 1);
    return std::max(flops(static_cast<double>(rows), keys + kRowOverheadKeys) / rate,
                    keys * static_cast<double>(key_bytes()) / Chip::kReadBytes);
  }

  /// Each comes from memory once, and the tasks of other rows find it in a cache.
  [[nodiscard]] double keys_seen() const {
    double keys = 0;
    for (const Sequence& sequence : problem_.sequences) {
      if (sequence.q_len > 0) keys += static_cast<double>(seen_by_any(problem_, sequence, {0, sequence.q_len}).count());
    }
    return keys;
  }

  /// How many of `keys` the middle query sees, which is about what the average query does.
  [[nodiscard]] double typical_keys(const Sequence& sequence, Range queries, Range keys) const {
    if (problem_.indices) return static_cast<double>(keys.size());
    const VisibleKeys seen = seen_by(problem_, sequence, (queries.begin + queries.end) / 2);
    return static_cast<double>(VisibleKeys{intersect(seen.kept, keys), intersect(seen.near, keys)}.count());
  }

  /// The most rows that the decode kernel takes. Its time grows with each bundle, which reads all of K and V again,
  /// while the prefill kernel pays for whole panels, however few lanes hold rows. They break even at about one and a
  /// half panels. That comes sooner where prefill is cheaper: at one panel on bfloat16 instructions, and at one and a
  /// quarter for float32 K on 16 lanes.
  [[nodiscard]] int64_t most_decode_rows() const {
    if (plan_.arithmetic == Arithmetic::bfloat16) return chip_.panel_rows();
    const bool sooner = chip_.lanes >= 16 && problem_.k_encoding == Encoding{std::nullopt, DType::float32};
    return chip_.panel_rows() * (sooner ? 5 : 6) / 4;
  }

  [[nodiscard]] Kernel choose_kernel(int64_t rows, bool long_keys) const {
    // Panels of so few rows would make too few tasks for many cores, and gain little on a few.
    if (problem_.kv_heads == 1 && rows <= kLoneHeadRows && long_keys) return Kernel::decode;
    // Rows that nearly fill one panel waste no lanes, so prefill needs less arithmetic for them. But it takes one KV
    // head at a time, and so reads bshd with gaps. It wins only if there is one KV head, or a panel has 32 rows.
    const bool fills_panel = (problem_.kv_heads == 1 || chip_.lanes >= 16) && rows > chip_.panel_rows() * 3 / 4 &&
                             rows <= chip_.panel_rows();
    return rows > most_decode_rows() || fills_panel ? Kernel::prefill : Kernel::decode;
  }

  [[nodiscard]] int64_t choose_block_kv(const Tiling& tiling) const {
    if (tiling.kernel == Kernel::prefill) {
      const bool few_panels = tiling.sharing_rows <= kFewPanels * chip_.panel_rows() && !tiling.bfloat16;
      return few_panels || head_dims() > kWideRow ? 64 : kMaxBlockKv;
    }
    return decode_tile_keys(problem_, tiling.sharing_rows, tiling.int16);
  }

  /// Left padding comes from the rest of the batch, so its rows are tiled apart and change nothing for the others.
  void add_tilings(int64_t index, std::vector<Tiling>& tilings) const {
    const Sequence& sequence = problem_.sequences[index];
    const int64_t padding = sequence.q_len - without_padding(problem_, sequence).q_len;
    add_tilings(index, {0, padding}, tilings);
    add_tilings(index, {padding, sequence.q_len}, tilings);
  }

  void add_tilings(int64_t index, Range queries, std::vector<Tiling>& tilings) const {
    const int64_t rows = queries.size() * problem_.group;
    if (rows == 0) return;
    const bool long_keys = problem_.sequences[index].valid_keys.size() >= kLongKeys;
    const Kernel kernel = forced_.kernel.value_or(choose_kernel(problem_.indices ? problem_.group : rows, long_keys));
    // A row or two beyond a few whole panels would cost as much as one more. The decode kernel takes them instead.
    const int64_t panel = chip_.panel_rows();
    const bool spills =
        kernel == Kernel::prefill && long_keys && rows < kFewPanels * panel && rows % panel <= panel / 4;
    const int64_t spilled = spills && !problem_.indices && !forced_.kernel ? rows % panel : 0;
    const int64_t end = queries.end * problem_.group;
    tilings.push_back(choose_tiling(index, queries, {end - rows, end - spilled}, kernel));
    if (spilled > 0) tilings.push_back(choose_tiling(index, queries, {end - spilled, end}, Kernel::decode));
  }

  /// Tiles begin at the first valid key, so that left padding moves them along. But MXFP8's scales for V cover runs
  /// of 32 stored keys, which a tile must not cut.
  [[nodiscard]] int32_t tile_origin(const Sequence& sequence) const {
    const bool from_zero = problem_.indices || problem_.v_encoding.format == Format::mxfp8;
    return from_zero ? 0 : static_cast<int32_t>(sequence.valid_keys.begin);
  }

  [[nodiscard]] Tiling choose_tiling(int64_t index, Range queries, Range own_rows, Kernel kernel) const {
    const Sequence& sequence = problem_.sequences[index];
    const int64_t rows = own_rows.size();
    Tiling tiling;
    tiling.sequence = index;
    tiling.rows = own_rows;
    tiling.kernel = kernel;
    tiling.sharing_rows = problem_.indices ? problem_.group : rows;
    tiling.bfloat16 = plan_.arithmetic == Arithmetic::bfloat16 &&
                      (tiling.kernel == Kernel::prefill || (chip_.bfloat16_decode && all_bfloat16(problem_))) &&
                      (forced_.arithmetic || averages_roundings(problem_, without_padding(problem_, sequence)));
    tiling.int16 =
        int16_ && kernel == Kernel::decode && (forced_.int16 || averages_int16_roundings(problem_, sequence));
    tiling.block_kv = static_cast<int32_t>(forced_.block_kv.value_or(choose_block_kv(tiling)));
    const int64_t fitting = std::max<int64_t>(round_down(kTaskStateBytes / (4 * head_dims()), 32), 32);
    // Larger tasks pack a tile less often. They fit where L2 is twice as large, or Q and the tile are in bfloat16.
    const int64_t caches = tiling.bfloat16 || chip_.l2_bytes >= 2 * kSmallL2 ? 2 : 1;
    const int64_t most_rows = tiling.kernel == Kernel::decode ? std::max(most_decode_rows(), kLoneHeadRows)
                                                              : std::min(fitting, kMaxTaskRows) * caches;
    tiling.task_rows = std::min(tiling.sharing_rows, forced_.block_q.value_or(most_rows));
    if (tiling.kernel == Kernel::decode) {
      // A tile is skipped for all of a task's heads or for none, so heads with block masks of their own stay apart.
      const bool together = problem_.heads_interleaved && problem_.block_mask.strides[1] == 0;
      const int64_t heads = together ? ceil_div(kHeadRunBytes, problem_.k_encoding.bytes(problem_.head_dim)) : 1;
      // A task walks one list of keys, so heads with indices of their own never share one.
      const int64_t sharing_heads = problem_.indices.strides[3] != 0 ? 1 : problem_.kv_heads;
      tiling.task_heads = std::min({forced_.heads_per_task.value_or(heads), sharing_heads,
                                    kMaxTaskRows / round_up(tiling.task_rows, kBundleRows)});
    }
    split_keys(sequence, queries, tiling);
    const double keys = typical_keys(sequence, queries, {0, tiling.keys.end});
    tiling.nanoseconds = task_nanoseconds(tiling.sharing_rows, keys, tiling.bfloat16) *
                         static_cast<double>(problem_.kv_heads) * static_cast<double>(rows) /
                         static_cast<double>(tiling.sharing_rows);
    return tiling;
  }

  void split_keys(const Sequence& sequence, Range queries, Tiling& tiling) const {
    const VisibleKeys seen = seen_by_any(problem_, sequence, queries);
    tiling.keys = problem_.indices ? Range{0, problem_.indices_per_query} : seen.near.empty() ? seen.kept : seen.near;
    if (!problem_.indices && !seen.kept.empty()) tiling.keys.end = std::max(tiling.keys.end, seen.kept.end);
    if (tiling.keys.empty()) {
      tiling.keys = {};
      return;
    }
    tiling.keys.begin -= (tiling.keys.begin - tile_origin(sequence)) % tiling.block_kv;
    // A tiny call would notice the time that it takes to find that it needs no splits.
    if (tiling.keys.size() <= kMaxBlockKv && !forced_.kv_splits) return;
    const int64_t rows = std::min(tiling.sharing_rows, kMaxLength);
    const double runs = static_cast<double>(tiling.rows.size()) / static_cast<double>(tiling.sharing_rows);
    const double groups = runs * static_cast<double>(problem_.kv_heads);
    const int64_t tasks = ceil_div(rows, tiling.kernel == Kernel::decode ? kBundleRows : kLargestPanel);
    const SplitRequest request{
        .keys = tiling.keys,
        .block_kv = tiling.block_kv,
        .rows = rows,
        .most_tasks = static_cast<int64_t>(std::min(groups * static_cast<double>(tasks), kMaxTasks)),
        .flops =
            groups * flops(static_cast<double>(round_up(rows, kBundleRows)), static_cast<double>(tiling.keys.size()))};
    tiling.split_ends = forced_.kv_splits  ? equal_splits(request, *forced_.kv_splits)
                        : problem_.indices ? fixed_splits(request)
                                           : tapering_splits(request);
    tiling.splits = std::ssize(tiling.split_ends);
  }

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
                      .tile_origin = tile_origin(problem_.sequences[tiling.sequence]),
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
      plan_.flops += heads * flops(static_cast<double>(task.rows.size()), keys);
      if (problem_.indices) plan_.kv_bytes += heads * keys * static_cast<double>(key_bytes());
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
    const double keys = typical_keys(problem_.sequences[task.sequence], queries_of(problem_, task.rows), task.keys);
    task.nanoseconds = static_cast<float>(static_cast<double>(task.kv_heads.size()) *
                                          task_nanoseconds(task.rows.size(), keys, task.bfloat16));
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
  Chip chip_;
  Forced forced_;
  bool int16_;
  Plan plan_;
};

}  // namespace

Plan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides) {
  return Planner(problem, chip, overrides).finish();
}

}  // namespace fourstroke::cpu
