// The events and counting flags of one launch. Each set carries a clock to the wait that consumes it.
#pragma once

#include <compare>
#include <deque>

#include "ascend/model/timeline.h"

namespace fourstroke::ascend::model {

/// Which cores a launch runs on.
struct Cores {
  uint32_t blocks = 1;
  KernelKind kind = KernelKind::mixed_1_2;

  [[nodiscard]] uint32_t groups() const { return kind == KernelKind::vector ? (blocks + 1) / 2 : blocks; }
  [[nodiscard]] bool mixed() const { return kind == KernelKind::mixed_1_1 || kind == KernelKind::mixed_1_2; }
  [[nodiscard]] bool has(uint32_t group, int core) const;
};

class Flags {
 public:
  Flags(Cores cores, Order& order, HazardLog& log) : cores_(cores), order_(order), log_(log) {}

  void set(const Signal& signal, const Visit& visit, const Clock& clock, const Stamp& stamp);
  /// Consumes the sets that the wait needs, and adds what they knew to `clock`. Gives the latest one's stamp, or
  /// nothing if one has not come.
  std::optional<Stamp> try_wait(const Signal& awaited, const Visit& visit, Clock& clock);

  void report_stuck(const Signal& awaited, const Visit& visit);
  /// For a group that has ended. It also frees that group's counters.
  void report_leftovers(uint32_t group);

 private:
  /// One counter in a group: from a core to a core, or from a pipe to a pipe.
  struct Wire {
    uint32_t group;
    int from_core, to_core;
    uint8_t mode;
    uint16_t id;
    Pipe from_pipe, to_pipe;

    // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the 0 in the implied comparisons for a pointer.
    auto operator<=>(const Wire&) const = default;
  };
  struct Pending {
    Signal signal;
    Visit visit;
    Clock clock;
    Stamp stamp;
  };
  struct Counter {
    std::deque<Pending> pending;
    std::deque<std::pair<int, uint32_t>> waits;  ///< The lane and step of the latest ones.
  };
  using Member = std::pair<uint32_t, int>;  ///< A group, and a core in it.

  [[nodiscard]] std::vector<Wire> wires(const Signal& signal, const Visit& visit, bool outgoing) const;
  /// The cores that meet in a flag of mode 0 or 1.
  [[nodiscard]] std::vector<Member> members(const Signal& signal, const Visit& visit) const;
  std::deque<Pending>& arrivals(const Signal& signal, Member member);
  Signal with_mode(Signal signal, const Visit& visit);
  void meet(const Pending& arrival);
  void push(const Wire& wire, const Pending& pending);
  void report(HazardKind kind, const Signal& signal, const Visit& visit, std::string message);

  Cores cores_;
  Order& order_;
  HazardLog& log_;
  std::map<Wire, Counter> counters_;
};

}  // namespace fourstroke::ascend::model
