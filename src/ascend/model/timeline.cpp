#include "ascend/model/timeline.h"

#include <algorithm>

#include "plan/ascend/chip.h"

namespace fourstroke::ascend::model {

Issue Timeline::issue(int core, const Instruction& instruction) {
  const int scalar = lane_of(core, Pipe::scalar);
  std::vector<FlagSet>& flags = timing_.flags.at(core);
  timing_.busy.at(scalar) += instruction.issue_cycles;
  const Issue issued{lanes_.at(scalar).free += instruction.issue_cycles, static_cast<uint32_t>(flags.size())};
  if (instruction.sets_flag()) flags.push_back({instruction.signal.id});
  return issued;
}

void Timeline::hold(int core, double until, Pipe pipe) {
  stall(lane_of(core, Pipe::scalar), until, kBusyPipe + static_cast<int>(pipe));
}

void Timeline::start(int lane, const Issue& issued) {
  const Stamp& scalar = lanes_.at(lane / kPipes * kPipes).latest;
  stall(lane, issued.time, issued.time - scalar.stall_end < kLatencyCycles ? scalar.stall_cause : kBusyPipe);
}

void Timeline::work(int index, const Instruction& instruction, const Issue& issued) {
  Lane& lane = lanes_.at(index);
  const double begin = lane.free;
  lane.free += instruction.cost.cycles;
  if (instruction.cost.l2_bytes > 0) {
    l2_bytes_ += instruction.cost.l2_bytes;
    hbm_bytes_ += instruction.cost.hbm_bytes;
    lane.free = std::max({lane.free, l2_bytes_ / bandwidth_.l2, hbm_bytes_ / bandwidth_.hbm});
  }
  lane.done = std::max(lane.done, lane.free + instruction.cost.latency);
  timing_.busy.at(index) += lane.free - begin;
  timing_.cycles = std::max(timing_.cycles, lane.done);
  if (instruction.pipe != Pipe::scalar)
    trace({begin, lane.free, index, issued.stretch, instruction.name, instruction.site});
}

/// An event from a pipe that was stalled itself passes the blame on.
void Timeline::wait(int lane, const Signal& signal, const Stamp& stamp) {
  if (signal.mode != Signal::kEvent) return stall(lane, stamp.time, signal.id % kSecondVectorCore);
  const auto own_work = static_cast<Cause>(kBusyPipe + static_cast<int>(stamp.pipe));
  stall(lane, stamp.stall_begin, own_work);
  stall(lane, stamp.stall_end, stamp.stall_cause);
  stall(lane, stamp.time, own_work);
}

Stamp Timeline::set(int index, const Signal& signal, const Issue& issued) {
  Stamp stamp = lanes_.at(index).latest;
  stamp.pipe = pipe_of(index);
  stamp.time = done(index);
  if (signal.mode == Signal::kEvent) return stamp;
  timing_.flags.at(index / kPipes).at(issued.stretch).time = stamp.time;
  stamp.time += kLatencyCycles;
  return stamp;
}

/// The pipe is still at work while it empties.
void Timeline::drain_lane(int index) {
  Lane& lane = lanes_.at(index);
  timing_.busy.at(index) += done(index) - lane.free;
  if (lane.span != SIZE_MAX && timing_.spans[lane.span].end == lane.free) timing_.spans[lane.span].end = done(index);
  lane.free = done(index);
}

void Timeline::drain(int core) {
  double& scalar = lanes_.at(core * kPipes).free;
  for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane) scalar = std::max(scalar, done(lane));
  timing_.cycles = std::max(timing_.cycles, scalar);
}

void Timeline::stall(int index, double until, Cause cause) {
  Lane& lane = lanes_.at(index);
  if (until <= lane.free) return;
  timing_.stalls.at(index).at(cause) += until - lane.free;
  Stamp& latest = lane.latest;
  // A long stall often ends in a short one for another cause. The longer one is worth passing on.
  if (latest.stall_end != lane.free || until - lane.free > latest.stall_end - latest.stall_begin) {
    latest = {.stall_begin = lane.free, .stall_end = until, .stall_cause = cause};
  }
  lane.free = until;
}

void Timeline::trace(const Span& next) {
  size_t& open = lanes_.at(next.lane).span;
  if (open != SIZE_MAX) {
    Span& span = timing_.spans[open];
    const bool alike =
        by_lines_ ? span.site.line == next.site.line && span.call == next.call : span.stretch == next.stretch;
    if (alike && next.begin - span.end <= kScalarLoadCycles) {
      span.end = next.end;
      return;
    }
  }
  if (timing_.spans.size() == kMostSpans) return;
  open = timing_.spans.size();
  timing_.spans.push_back(next);
}

}  // namespace fourstroke::ascend::model
