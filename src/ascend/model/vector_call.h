// A call of the vector pipe: its lanes and repeats as accesses, as a cost, and as numbers to compute with.
#pragma once

#include "ascend/model/api/lanes.h"
#include "ascend/model/call.h"

namespace fourstroke::ascend::model {

inline constexpr uint32_t kRepeatBytes = 256, kMostLanes = 128;

/// One repeat's values, by lane.
using Values = std::array<double, kMostLanes>;

/// The lanes that each repeat works on.
struct Walk {
  struct Run {
    uint32_t begin, end;
  };

  uint32_t width = 0;  ///< The lanes of a whole repeat.
  uint64_t repeats = 0;
  uint32_t last_width = 0;  ///< Where a count ends in the last repeat.
  std::vector<Run> runs;

  /// Calls visit(run) for the lanes of one repeat.
  template <class Visit>
  void for_each_run(uint64_t repeat, const Visit& visit) const {
    for (const Run& run : runs) visit(Run{run.begin, repeat + 1 == repeats ? std::min(run.end, last_width) : run.end});
  }
};

/// An operand's bytes in UB.
struct Operand {
  uint8_t* first = nullptr;
  Type type = Type::other;
  uint64_t block_stride = 0, repeat_stride = 0;  ///< In bytes.

  void load(const Walk& walk, uint64_t repeat, Values& values) const;
  void store(const Walk& walk, uint64_t repeat, const Values& values) const;
};

class VectorCall : public Call {
 public:
  /// The widest of its types sets the lanes of a repeat.
  VectorCall(const char* name, const Lanes& lanes, Type widest, Site site);

  [[nodiscard]] const Walk& walk() const { return walk_; }
  /// A chip does nothing for a count or a mask of 0.
  [[nodiscard]] bool empty() const { return walk_.repeats == 0 || walk_.runs.empty(); }

  Operand declare(Use use, const Strided& tensor);
  /// A result may take a source's place exactly, or lie apart from it. With `accumulates`, it may also build on it from
  /// repeat to repeat.
  void require_no_partial_overlap(const Strided& target, const Strided& source, bool accumulates);
  void require_type(Type type, std::initializer_list<Type> on_910b, std::initializer_list<Type> more_on_950 = {});
  /// For each repeat.
  void takes_passes(double passes, bool has_repeat_barrier = true);

 private:
  [[nodiscard]] Operand layout_of(const Strided& tensor) const;

  Walk walk_;
  bool dense_;
};

}  // namespace fourstroke::ascend::model
