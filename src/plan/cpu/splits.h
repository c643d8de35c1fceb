// Split-KV, as in Flash-Decoding: a sequence whose rows and heads make too few tasks also has its keys divided.
//
// Where the splits end changes rounding, so it may not follow the thread count. Equal splits would balance only the
// counts that divide them, and short ones cost time. So they taper, as in guided self-scheduling: workers draw the long
// ones first, and the short ones fill what gaps are left.
#pragma once

#include <vector>

#include "core/range.h"

namespace fourstroke::cpu {

/// What is known of a sequence when its keys are split.
struct SplitRequest {
  Range keys;          ///< It begins where a tile does.
  int64_t block_kv;    ///< Each split is a whole number of tiles.
  int64_t rows;        ///< That share the keys.
  int64_t most_tasks;  ///< That one split's rows and heads can be divided into.
  double flops;        ///< Of the whole sequence.
};

/// Where each split ends. The last ends with the keys.
using SplitEnds = std::vector<int64_t>;

SplitEnds tapering_splits(const SplitRequest& request);

/// For a list of indices, which may be padded to any length without moving its splits.
SplitEnds fixed_splits(const SplitRequest& request);

/// At most `count` splits of one length.
SplitEnds equal_splits(const SplitRequest& request, int64_t count);

}  // namespace fourstroke::cpu
