#include "ascend/model/flags.h"

#include "core/error.h"
#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend::model {

std::vector<Flags::Wire> Flags::wires(const Signal& signal, int core, bool outgoing) {
  const auto with = [&](int peer, int id) {
    return Wire{
        outgoing ? core : peer, outgoing ? peer : core, signal.mode, static_cast<uint16_t>(id), signal.from, signal.to};
  };
  if (signal.mode == Signal::kEvent) return {with(core, signal.id)};
  if (core != kCube) return {with(kCube, signal.id)};
  if (signal.mode == 4) return {with(1 + signal.id / kSecondVectorCore, signal.id % kSecondVectorCore)};
  return {with(1, signal.id), with(2, signal.id)};
}

void Flags::set(const Signal& signal, const Visit& visit, const Clock& clock, const Stamp& stamp) {
  const size_t capacity = signal.mode == Signal::kEvent ? 1 : 15;
  for (const Wire& wire : wires(signal, visit.lane / kPipes, true)) {
    Counter& counter = counters_[wire];
    // There is room for this set only if it is certain to follow the wait that made the room.
    const size_t earlier_sets = counter.waits.size() + counter.pending.size();
    bool room = counter.pending.size() < capacity;
    if (room && earlier_sets >= capacity) {
      const auto [lane, step] = counter.waits[earlier_sets - capacity];
      room = step <= clock.at(lane);
    }
    if (!room) {
      report(HazardKind::flag_overflow, signal, visit,
             concat("it counts to ", capacity, ", and nothing keeps this set from running further ahead of the waits"));
    }
    counter.pending.push_back({signal, visit, clock, stamp});
  }
}

std::optional<Stamp> Flags::try_wait(const Signal& signal, const Visit& visit, Clock& clock) {
  const std::vector<Wire> needed = wires(signal, visit.lane / kPipes, false);
  for (const Wire& wire : needed) {
    if (counters_[wire].pending.empty()) return std::nullopt;
  }
  Stamp latest;
  for (const Wire& wire : needed) {
    Counter& counter = counters_[wire];
    merge(clock, counter.pending.front().clock);
    if (counter.pending.front().stamp.time >= latest.time) latest = counter.pending.front().stamp;
    counter.pending.pop_front();
    counter.waits.emplace_back(visit.lane, visit.step);
  }
  return latest;
}

void Flags::report_stuck(const Signal& signal, const Visit& visit) {
  std::string setters;
  for (const Wire& needed : wires(signal, visit.lane / kPipes, false)) {
    if (!counters_[needed].pending.empty()) continue;
    setters += (setters.empty() ? "" : " and ") + core_name(visit.group, needed.from_core);
    for (const auto& [wire, counter] : counters_) {
      const bool same_ends = wire.from_core == needed.from_core && wire.to_core == needed.to_core;
      if (!same_ends || wire.id != needed.id || wire.mode == needed.mode || counter.pending.empty()) continue;
      report(HazardKind::mode_mismatch, signal, visit,
             concat(counter.pending.front().visit.text(), " set it in mode ", int{wire.mode}));
    }
  }
  report(HazardKind::deadlock, signal, visit, concat("waits for a set from ", setters, " that never comes"));
}

void Flags::report_leftovers() {
  for (const auto& [wire, counter] : counters_) {
    if (counter.pending.empty()) continue;
    const Pending& first = counter.pending.front();
    report(HazardKind::flag_leftover, first.signal, first.visit,
           concat("the kernel ends with a count of ", counter.pending.size(), " that no wait took"));
  }
}

void Flags::report(HazardKind kind, const Signal& signal, const Visit& visit, std::string message) {
  log_.add({kind, visit.core(), visit.pipe(), name_of(signal), name_of(visit.site), std::move(message)});
}

}  // namespace fourstroke::ascend::model
