// One memory of a core, or one allocation in GM: its bytes, their history, and names for reports.
#pragma once

#include "ascend/model/shadow.h"
#include "plan/ascend/chip.h"

namespace fourstroke::ascend::model {

/// Names a stretch of memory, as a debugger's symbol does.
struct Label {
  std::string name;
  Buffer buffer;
};

struct Storage {
  /// NaN in every float format.
  static constexpr uint8_t kPoison = 0xFF;

  std::string name;
  Memory memory = Memory::gm;
  std::vector<uint8_t> bytes;
  bool input = false;            ///< Filled by the host and never written, so it needs no history.
  uint64_t size = bytes.size();  ///< Larger than `bytes` in a run without values.
  double l2_miss_rate = 1;
  std::vector<Label> labels{};
  Shadow shadow{};
  /// For other people's kernels, which often move whole blocks of which they use only the start, compute what they do
  /// not need, and state the size of a GlobalTensor loosely. None of that matters on a chip.
  bool lenient = false;

  /// Such as "UB scores[1]".
  [[nodiscard]] std::string name_at(uint64_t offset) const;
};

/// Notes an access in its storage's history, and reports what it conflicts with.
void judge(const Access& access, const Visit& visit, const Clock& clock, const Order& order, HazardLog& log);

}  // namespace fourstroke::ascend::model
