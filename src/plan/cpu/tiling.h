// The planner's first half: each sequence's kernel, tiles and splits. These change rounding, so they look at one
// sequence alone, and its bits never depend on the batch or the threads.
#pragma once

#include "plan/cpu/forced.h"
#include "plan/cpu/splits.h"

namespace fourstroke::cpu {

inline constexpr double kMaxTasks = 1 << 24;

/// How some rows of one sequence are divided into tasks. Nearly always, those are all its rows.
struct Tiling {
  int64_t sequence = 0;
  Range rows;
  Kernel kernel = Kernel::prefill;
  bool bfloat16 = false, int16 = false;
  int32_t block_kv = 0, tile_origin = 0;
  int64_t sharing_rows = 0;  ///< Rows that may share a task: all, or one token's if each has its own indices.
  int64_t task_rows = 0, task_heads = 1;  ///< As many as suit the caches, until the balance asks for fewer.
  Range keys;            ///< What the splits divide. Earlier keys that keep_first adds go to the first split.
  SplitEnds split_ends;  ///< Empty if the keys are not split.
  int64_t splits = 1, splits_per_task = 1;
  double nanoseconds = 0;
};

struct Tilings {
  Arithmetic arithmetic;
  std::vector<Tiling> all;  ///< In the order of the sequences.
};

Tilings choose_tilings(const Problem& problem, const Chip& chip, const Forced& forced);

}  // namespace fourstroke::cpu
