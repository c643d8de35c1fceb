#include "ascend/model/flags.h"

#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend::model {
namespace {

/// Stands for the meeting of mode 0 or 1, at one end of a wire.
constexpr int kMeeting = -1;

constexpr size_t kFlagCapacity = 15;

}  // namespace

bool Cores::has(uint32_t group, int core) const {
  if (kind == KernelKind::vector) return core != kCube && 2 * group + core <= blocks;
  return core <= (kind == KernelKind::cube ? 0 : kind == KernelKind::mixed_1_1 ? 1 : 2);
}

std::vector<Flags::Wire> Flags::wires(const Signal& signal, const Visit& visit, bool outgoing) const {
  const int core = visit.lane / kPipes;
  const auto with = [&](int peer, int id) {
    return Wire{visit.group, outgoing ? core : peer,    outgoing ? peer : core,
                signal.mode, static_cast<uint16_t>(id), signal.from,
                signal.to};
  };
  if (signal.mode == Signal::kEvent) return {with(core, signal.id)};
  if (signal.mode <= 1) return {with(kMeeting, signal.id)};
  if (core != kCube) return {with(kCube, signal.id)};
  if (signal.mode == 4) return {with(1 + signal.id / kSecondVectorCore, signal.id % kSecondVectorCore)};
  if (cores_.kind == KernelKind::mixed_1_1) return {with(1, signal.id)};
  return {with(1, signal.id), with(2, signal.id)};
}

std::vector<Flags::Member> Flags::members(const Signal& signal, const Visit& visit) const {
  std::vector<Member> all;
  const bool on_cube = visit.lane / kPipes == kCube;
  for (uint32_t group = 0; group < cores_.groups(); ++group) {
    for (int core = 0; core < kCores && (signal.mode == 0 || group == visit.group); ++core) {
      if (cores_.has(group, core) && (core == kCube) == on_cube) all.emplace_back(group, core);
    }
  }
  return all;
}

std::deque<Flags::Pending>& Flags::arrivals(const Signal& signal, Member member) {
  return counters_[{member.first, member.second, kMeeting, signal.mode, signal.id, signal.from, signal.to}].pending;
}

/// When the last member has arrived, each gets a set that knows what all of them knew.
void Flags::meet(const Pending& arrival) {
  const Signal& signal = arrival.signal;
  const std::vector<Member> all = members(signal, arrival.visit);
  arrivals(signal, {arrival.visit.group, arrival.visit.lane / kPipes}).push_back(arrival);
  if (std::any_of(all.begin(), all.end(), [&](Member member) { return arrivals(signal, member).empty(); })) return;
  Pending joined = arrival;
  Clock known;
  for (const Member& member : all) {
    const Pending& first = arrivals(signal, member).front();
    order_.merge(known, signal.mode == 0 ? order_.exported(first.clock, member.first) : first.clock);
    if (first.stamp.time > joined.stamp.time) joined.stamp = first.stamp;
    arrivals(signal, member).pop_front();
  }
  for (const auto& [group, core] : all) {
    joined.clock = signal.mode == 0 ? order_.imported(known, group) : known;
    push({group, kMeeting, core, signal.mode, signal.id, signal.from, signal.to}, joined);
  }
}

/// A flag has room for a set only if that is certain to follow the wait that made the room. Events have a weaker rule,
/// which the recorder checks.
void Flags::push(const Wire& wire, const Pending& pending) {
  Counter& counter = counters_[wire];
  const size_t earlier_sets = counter.waits.size() + counter.pending.size();
  bool room = counter.pending.size() < kFlagCapacity;
  if (room && earlier_sets >= kFlagCapacity) {
    const auto [lane, step] = counter.waits[earlier_sets - kFlagCapacity];
    room = step <= pending.clock.steps.at(lane);
  }
  if (!room && wire.mode != Signal::kEvent) {
    report(
        HazardKind::flag_overflow, pending.signal, pending.visit,
        concat("it counts to ", kFlagCapacity, ", and nothing keeps this set from running further ahead of the waits"));
  }
  counter.pending.push_back(pending);
}

void Flags::set(const Signal& signal, const Visit& visit, const Clock& clock, const Stamp& stamp) {
  if (signal.mode <= 1) return meet({signal, visit, clock, stamp});
  for (const Wire& wire : wires(signal, visit, true)) push(wire, {signal, visit, clock, stamp});
}

/// The mode in which the flag is on its way to this core, or else the usual one for the kernel.
Signal Flags::with_mode(Signal signal, const Visit& visit) {
  if (signal.mode != Signal::kAnyMode) return signal;
  for (signal.mode = 0; signal.mode < 2; ++signal.mode) {
    const bool has_arrived = !arrivals(signal, {visit.group, visit.lane / kPipes}).empty();
    if (has_arrived || !counters_[wires(signal, visit, false).front()].pending.empty()) return signal;
  }
  signal.mode = cores_.mixed() ? 2 : 0;
  return signal;
}

std::optional<Stamp> Flags::try_wait(const Signal& awaited, const Visit& visit, Clock& clock) {
  const Signal signal = with_mode(awaited, visit);
  const std::vector<Wire> needed = wires(signal, visit, false);
  for (const Wire& wire : needed) {
    if (counters_[wire].pending.empty()) return std::nullopt;
  }
  Stamp latest;
  for (const Wire& wire : needed) {
    Counter& counter = counters_[wire];
    order_.merge(clock, counter.pending.front().clock);
    if (counter.pending.front().stamp.time >= latest.time) latest = counter.pending.front().stamp;
    counter.pending.pop_front();
    counter.waits.emplace_back(visit.lane, visit.step);
    if (counter.waits.size() > kFlagCapacity) counter.waits.pop_front();
  }
  return latest;
}

void Flags::report_stuck(const Signal& awaited, const Visit& visit) {
  const Signal signal = with_mode(awaited, visit);
  const int core = visit.lane / kPipes;
  std::vector<Member> absent;
  if (signal.mode <= 1) {
    absent = members(signal, visit);
    std::erase_if(absent, [&](Member member) { return !arrivals(signal, member).empty(); });
  }
  for (const Wire& needed : wires(signal, visit, false)) {
    if (needed.from_core != kMeeting && counters_[needed].pending.empty())
      absent.emplace_back(visit.group, needed.from_core);
    for (const auto& [wire, counter] : counters_) {
      const bool to_here = wire.group == visit.group && wire.to_core == core && wire.id == needed.id;
      const bool both_flags = wire.mode != Signal::kEvent && needed.mode != Signal::kEvent;
      if (!to_here || !both_flags || wire.mode == needed.mode || counter.pending.empty()) continue;
      report(HazardKind::mode_mismatch, signal, visit,
             concat(counter.pending.front().visit.place().text(), " set it in mode ", int{wire.mode}));
    }
  }
  std::string setters;
  for (size_t index = 0; index < std::min<size_t>(absent.size(), 2); ++index)
    setters += (index == 0 ? "" : " and ") + core_name(absent[index].first, absent[index].second);
  if (absent.size() > 2) setters += concat(" and ", absent.size() - 2, " more");
  report(HazardKind::deadlock, signal, visit, concat("waits for a set from ", setters, " that never comes"));
}

void Flags::report_leftovers(uint32_t group) {
  const auto first_of = [&](uint32_t number) {
    return counters_.lower_bound({number, kMeeting, kMeeting, 0, 0, {}, {}});
  };
  for (auto entry = first_of(group), end = first_of(group + 1); entry != end;) {
    const auto& [wire, counter] = *entry;
    if (counter.pending.empty()) {
      entry = counters_.erase(entry);
      continue;
    }
    const Pending& first = counter.pending.front();
    report(HazardKind::flag_leftover, first.signal, first.visit,
           concat("the kernel ends with a count of ", counter.pending.size(), " that no wait took"));
    ++entry;
  }
}

void Flags::report(HazardKind kind, const Signal& signal, const Visit& visit, std::string message) {
  log_.add({visit.place(), kind, name_of(signal), std::move(message)});
}

}  // namespace fourstroke::ascend::model
