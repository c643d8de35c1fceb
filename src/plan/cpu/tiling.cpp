#include "plan/cpu/tiling.h"

#include "plan/cpu/costs.h"
#include "plan/cpu/decode_choices.h"
#include "plan/cpu/prefill_choices.h"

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

class Tiler {
 public:
  Tiler(const Problem& problem, const Chip& chip, const Forced& forced)
      : problem_(problem),
        chip_(chip),
        forced_(forced),
        costs_(problem, chip),
        int16_(decodes_in_int16(problem, chip, forced.int16)),
        arithmetic_(choose_prefill_arithmetic(problem, chip, forced.arithmetic)) {
    if (arithmetic_ == Arithmetic::mxfp8 && forced.block_kv) {
      check_between("block_kv, with q, k and v in mxfp8,", *forced.block_kv, kScaleBlock, kScaleBlock);
    }
  }

  [[nodiscard]] Tilings choose() const {
    Tilings tilings{arithmetic_, {}};
    tilings.all.reserve(problem_.sequences.size());
    for (int64_t index = 0; index < problem_.batch(); ++index) add_tilings(index, tilings.all);
    return tilings;
  }

 private:
  /// The most rows that the decode kernel takes. Its time grows with each bundle, which reads all of K and V again,
  /// while the prefill kernel pays for whole panels, however few lanes hold rows. They break even at about one and a
  /// half panels. That comes sooner where prefill is cheaper: at one panel on bfloat16 instructions, and at one and a
  /// quarter for float32 K on 16 lanes.
  [[nodiscard]] int64_t most_decode_rows() const {
    if (arithmetic_ == Arithmetic::bfloat16) return chip_.panel_rows();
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
      return few_panels || costs_.head_dims() > kWideRow ? 64 : kMaxBlockKv;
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
    tiling.bfloat16 = arithmetic_ == Arithmetic::bfloat16 &&
                      (tiling.kernel == Kernel::prefill || (chip_.bfloat16_decode && all_bfloat16(problem_))) &&
                      (forced_.arithmetic || averages_roundings(problem_, without_padding(problem_, sequence)));
    tiling.int16 =
        int16_ && kernel == Kernel::decode && (forced_.int16 || averages_int16_roundings(problem_, sequence));
    tiling.block_kv = static_cast<int32_t>(forced_.block_kv.value_or(choose_block_kv(tiling)));
    tiling.tile_origin = tile_origin(sequence);
    const int64_t fitting = std::max<int64_t>(round_down(kTaskStateBytes / (4 * costs_.head_dims()), 32), 32);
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
    const double keys = costs_.typical_keys(sequence, queries, {0, tiling.keys.end});
    tiling.nanoseconds = costs_.task_nanoseconds(tiling.sharing_rows, keys, tiling.bfloat16) *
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
    tiling.keys.begin -= (tiling.keys.begin - tiling.tile_origin) % tiling.block_kv;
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
        .flops = groups * costs_.flops(static_cast<double>(round_up(rows, kBundleRows)),
                                       static_cast<double>(tiling.keys.size()))};
    tiling.split_ends = forced_.kv_splits  ? equal_splits(request, *forced_.kv_splits)
                        : problem_.indices ? fixed_splits(request)
                                           : tapering_splits(request);
    tiling.splits = std::ssize(tiling.split_ends);
  }

  const Problem& problem_;
  const Chip& chip_;
  const Forced& forced_;
  Costs costs_;
  bool int16_;
  Arithmetic arithmetic_;
};

}  // namespace

Tilings choose_tilings(const Problem& problem, const Chip& chip, const Forced& forced) {
  return Tiler(problem, chip, forced).choose();
}

}  // namespace fourstroke::cpu
