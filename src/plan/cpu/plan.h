// Divides a problem into tasks for CPU threads. A pure function of the problem and the chip.
#pragma once

#include <string>
#include <vector>

#include "core/problem.h"
#include "plan/cpu/tuning.h"

namespace fourstroke::cpu {

struct Chip {
  const char* isa = "";
  int lanes = 0;  ///< Floats in a vector.
  int workers = 0;
  double bfloat16_gain = 0;      ///< The nominal speed of its bfloat16 instructions over float32; 0 if it has none.
  bool bfloat16_decode = false;  ///< Whether they also serve the decode kernel.
  bool int16_decode = false;     ///< Whether the decode kernel has integer products.
  int64_t l2_bytes = 0;          ///< Of one core; 0 if it is not known.
  Tuning tuning{};

  /// The prefill kernel holds one row in each lane of two vectors.
  [[nodiscard]] int panel_rows() const { return 2 * lanes; }
  /// Nominal figures for one core, per nanosecond. They weigh tasks against each other and give the estimate.
  [[nodiscard]] double flops() const { return 11.0 * lanes; }
  static constexpr double kReadBytes = 15;
};

/// Reports and overrides call them "few_rows" and "many_rows".
enum class Kernel : std::uint8_t { decode, prefill };

/// How the products are computed. `int8` is for the prefill kernel alone.
enum class Arithmetic : std::uint8_t { float32, int8, mxfp8, bfloat16 };

inline constexpr int kMaxBlockKv = 128;
/// With this many rows, widening a tile costs about 1% of its products.
inline constexpr int64_t kMaxTaskRows = 256;
/// The decode kernel takes rows in bundles of up to this many, which share each load of K and V.
inline constexpr int kBundleRows = 4;
/// Beyond this many bundles or panels, a tile of K or V is used often enough to pay for a copy that suits the caches.
inline constexpr int64_t kFewBundles = 2, kFewPanels = 4;
/// Rows a multiple of this many bytes apart fall into at most 4 of L1's 64 sets.
inline constexpr int64_t kAliasingStride = 1024;

inline bool has_mods(const Problem& problem) {
  return problem.features.has(Feature::mask_mod) || problem.features.has(Feature::score_mod);
}

struct PlannedTask {
  int64_t sequence = 0;
  Range kv_heads;
  Range rows;
  Range keys;               ///< With indices: places in the query's sorted list of keys.
  int32_t block_kv = 0;     ///< Keys in a tile.
  int32_t tile_origin = 0;  ///< The key at which the sequence's first tile begins.
  Kernel kernel = Kernel::prefill;
  bool bfloat16 = false;    ///< Whether it takes Arithmetic::bfloat16. Even in such a plan, short sequences do not.
  bool int16 = false;       ///< Whether it decodes with integer products, whatever the plan's Arithmetic is.
  int32_t split_rows = -1;  ///< Its entry in Plan::split_rows, if its rows' keys are split.
  int32_t split = 0;        ///< The first of the splits that it takes.
  float nanoseconds = 0;

  [[nodiscard]] int64_t place_in_tile(int64_t key) const { return (key - tile_origin) % block_kv; }
};

/// Rows whose keys are split. cpu/split_kv.h merges their partial results.
struct SplitRows {
  Range kv_heads, rows;
  int64_t splits = 0;
  int64_t splits_per_task = 1;  ///< A power of two, so that a task is a whole subtree of the merge.
  int64_t borders = 0;          ///< Where its splits + 1 entries of Plan::split_borders begin.
  int64_t floats = 0;           ///< Of one partial result for all its rows.
  /// Where its partial results and its counters begin among those that workers share: it has one result and two
  /// counters for each subtree, unless there is only one.
  int64_t offset = 0, counters = 0;

  [[nodiscard]] int64_t subtrees() const { return ceil_div(splits, splits_per_task); }
};

/// Floats from one buffered row to the next: whole vectors of any width, and an odd number of cache lines, so that a
/// column of rows spreads over all cache sets.
constexpr int64_t padded_stride(int64_t width) { return round_up(width, 32) + 16; }

/// Floats from one row of the decode kernel's scores or weights to the next.
inline constexpr int64_t kScoreStride = padded_stride(kMaxBlockKv);

/// Byte offsets of one worker's buffers.
struct ScratchLayout {
  int64_t queries = 0, accumulators = 0;  ///< Q and O of all the task's rows.
  int64_t row_max = 0, row_sum = 0;
  int64_t keys = 0, values = 0;     ///< A packed copy of one tile.
  int64_t scores = 0, weights = 0;  ///< S and P of one tile.
  int64_t packed_weights = 0;       ///< One panel of P as bfloat16 or as integer codes.
  int64_t bias = 0;                 ///< What masks and ALiBi add to S, for one panel or bundle.
  int64_t tile_bias = 0;            ///< With mods, all that is added to one panel's S, in the shape of S.
  int64_t staged_rows = 0;          ///< Rows in plain order, on their way in or out.
  int64_t chosen_keys = 0;          ///< One query's indices, and as much room again to sort them.
  int64_t last_chosen = 0;          ///< A ChosenKeys, which says whose indices those are.
  int64_t subtrees = 0;             ///< Partial results that wait for their siblings.
  int64_t bytes = 0;
};

struct Plan {
  Chip chip;
  int workers = 0;
  Arithmetic arithmetic = Arithmetic::float32;
  std::vector<PlannedTask> tasks;  ///< Longest first.
  std::vector<SplitRows> split_rows;
  std::vector<int64_t> split_borders;

  [[nodiscard]] Range keys_of_split(const SplitRows& rows, int64_t split) const {
    return {split_borders[rows.borders + split], split_borders[rows.borders + split + 1]};
  }

  // The workspace: the counters of split_rows, the partial results that workers share, the mask's summary, and then
  // each worker's scratch.
  int64_t split_counters = 0, partial_floats = 0;
  int64_t partials_offset = 0, scratch_offset = 0;
  Range mask_summary;
  ScratchLayout scratch;
  int64_t workspace_bytes = 0;

  // The roofline.
  double flops = 0, kv_bytes = 0;
};

Plan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides);

std::string to_json(const Problem& problem, const Plan& plan);
std::string report(const Problem& problem, const Plan& plan);

}  // namespace fourstroke::cpu
