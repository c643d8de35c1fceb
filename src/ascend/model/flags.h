// The events and counting flags of one core group. Each set carries a clock to the wait that consumes it.
#pragma once

#include <deque>
#include <tuple>

#include "ascend/model/timeline.h"

namespace fourstroke::ascend::model {

class Flags {
 public:
  explicit Flags(HazardLog& log) : log_(log) {}

  void set(const Signal& signal, const Visit& visit, const Clock& clock, const Stamp& stamp);
  /// Consumes the sets that the wait needs, and adds what they knew to `clock`. Gives the latest one's stamp, or
  /// nothing if one has not come.
  std::optional<Stamp> try_wait(const Signal& signal, const Visit& visit, Clock& clock);

  void report_stuck(const Signal& signal, const Visit& visit);
  void report_leftovers();

 private:
  /// One counter: from a core to a core, or from a pipe to a pipe.
  struct Wire {
    int from_core, to_core;
    uint8_t mode;
    uint16_t id;
    Pipe from_pipe, to_pipe;

    [[nodiscard]] auto key() const { return std::tie(from_core, to_core, mode, id, from_pipe, to_pipe); }
    bool operator<(const Wire& other) const { return key() < other.key(); }
  };
  struct Pending {
    Signal signal;
    Visit visit;
    Clock clock;
    Stamp stamp;
  };
  struct Counter {
    std::deque<Pending> pending;
    std::vector<std::pair<int, uint32_t>> waits;  ///< The lane and step of each so far.
  };

  static std::vector<Wire> wires(const Signal& signal, int core, bool outgoing);
  void report(HazardKind kind, const Signal& signal, const Visit& visit, std::string message);

  HazardLog& log_;
  std::map<Wire, Counter> counters_;
};

inline void merge(Clock& clock, const Clock& other) {
  for (size_t lane = 0; lane < clock.size(); ++lane) clock[lane] = std::max(clock[lane], other[lane]);
}

}  // namespace fourstroke::ascend::model
