// Who last wrote and read each byte of a memory, and whether synchronization orders a new access after them.
#pragma once

#include <map>
#include <optional>

#include "ascend/model/hazard.h"
#include "ascend/model/program.h"

namespace fourstroke::ascend::model {

/// A lane is one pipe of one core of a group.
inline constexpr int kLanesInGroup = kCores * kPipes;

/// A vector clock: for each lane, how many of its instructions are known to have finished.
using Clock = std::array<uint32_t, kLanesInGroup>;

/// One execution of an instruction.
struct Visit {
  const char* name = "";
  Site site{};
  uint32_t launch = 0, group = 0;
  uint32_t step = 0;  ///< Its number in its lane, from 1.
  int lane = 0;

  [[nodiscard]] bool same_lane(const Visit& other) const {
    return launch == other.launch && group == other.group && lane == other.lane;
  }
  [[nodiscard]] std::string core() const { return core_name(group, lane / kPipes); }
  [[nodiscard]] const char* pipe() const { return name_of(static_cast<Pipe>(lane % kPipes)); }
  [[nodiscard]] std::string text() const;
};

struct Conflict {
  HazardKind kind;
  uint64_t offset;
  std::optional<Visit> other;
  bool other_wrote = true;
};

class Shadow {
 public:
  /// Notes the access. `clock` is what has finished when `visit` starts.
  std::optional<Conflict> touch(const Access& access, const Visit& visit, const Clock& clock);
  [[nodiscard]] std::optional<uint64_t> first_unwritten(uint64_t begin, uint64_t end) const;
  void clear() { spans_.clear(); }

 private:
  struct Write {
    Visit visit;
    uint64_t serial;
    uint64_t bytes_to_read;  ///< All that it wrote; 0 for a by-product.
    bool patches;
  };
  /// Bytes with one history. Those never written have no span.
  struct Span {
    uint64_t end;
    Write write;
    std::vector<Visit> readers;  ///< The latest of each lane since the write.
  };
  using Spans = std::map<uint64_t, Span>;
  class Inspection;

  Spans::iterator split_at(uint64_t offset);
  void read(uint64_t begin, uint64_t end, Inspection& inspection);
  void write(uint64_t begin, uint64_t end, const Write& write, Inspection& inspection);

  Spans spans_;
  uint64_t writes_ = 0;
};

}  // namespace fourstroke::ascend::model
