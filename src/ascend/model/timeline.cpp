#include "ascend/model/timeline.h"

#include <algorithm>

#include "plan/ascend/chip.h"

namespace fourstroke::ascend::model {
namespace {

bool sets_flag(const Instruction& instruction) {
  return instruction.action == Action::set && instruction.signal.mode != Signal::kEvent &&
         instruction.signal.id < kSecondVectorCore;
}

}  // namespace

bool ends_tile(const Instruction& instruction) {
  return sets_flag(instruction) && (instruction.signal.id == kProductsReady || instruction.signal.id == kProductsFree);
}

Timeline::Timeline(const GroupProgram& programs, Bandwidth bandwidth) : programs_(programs), bandwidth_(bandwidth) {
  for (int core = 0; core < kCores; ++core) {
    const Program& program = programs.at(core);
    std::array<uint32_t, kSecondVectorCore> sets{};
    for (size_t index = 0; index < program.size(); ++index) {
      if (!sets_flag(program[index])) continue;
      const auto flag = static_cast<uint8_t>(program[index].signal.id);
      strokes_.at(core).resize(index + 1, {sets.at(flag)++, flag});
    }
    strokes_.at(core).resize(program.size(), {0, Span::kNoFlag});
  }
}

double Timeline::issue(int core) { return lanes_.at(core * kPipes).free += kIssueCycles; }

void Timeline::start(int lane, double issued) {
  const Stamp& scalar = lanes_.at(lane / kPipes * kPipes).latest;
  stall(lane, issued, issued - scalar.stall_end < kLatencyCycles ? scalar.stall_cause : kBusyPipe);
}

void Timeline::work(int index, const Instruction& instruction) {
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
  if (instruction.pipe != Pipe::scalar) trace(index, instruction, begin, lane.free);
}

/// An event from a pipe that was stalled itself passes the blame on.
void Timeline::wait(int lane, const Signal& signal, const Stamp& stamp) {
  if (signal.mode != Signal::kEvent) return stall(lane, stamp.time, signal.id % kSecondVectorCore);
  const auto own_work = static_cast<Cause>(kBusyPipe + static_cast<int>(stamp.pipe));
  stall(lane, stamp.stall_begin, own_work);
  stall(lane, stamp.stall_end, stamp.stall_cause);
  stall(lane, stamp.time, own_work);
}

Stamp Timeline::set(int index, const Signal& signal) {
  const Lane& lane = lanes_.at(index);
  Stamp stamp = lane.latest;
  stamp.pipe = static_cast<Pipe>(index % kPipes);
  stamp.time = std::max(lane.free, lane.done);
  if (signal.mode == Signal::kEvent) return stamp;
  if (index / kPipes == 1 && signal.id == kProductsFree) timing_.tile_ends.push_back(stamp.time);
  stamp.time += kLatencyCycles;
  return stamp;
}

void Timeline::drain(int core) {
  double& scalar = lanes_.at(core * kPipes).free;
  for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane) {
    scalar = std::max({scalar, lanes_.at(lane).free, lanes_.at(lane).done});
  }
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

void Timeline::trace(int lane, const Instruction& instruction, double begin, double end) {
  const int core = lane / kPipes;
  const auto [tile, flag] = strokes_.at(core).at(&instruction - programs_.at(core).data());
  if (tile >= kTracedTiles) return;
  size_t& open = lanes_.at(lane).span;
  if (open != SIZE_MAX) {
    Span& span = timing_.spans[open];
    if (span.tile == tile && span.flag == flag && begin - span.end <= kScalarLoadCycles) {
      span.end = end;
      return;
    }
  }
  open = timing_.spans.size();
  timing_.spans.push_back({begin, end, tile, static_cast<uint8_t>(lane), flag});
}

}  // namespace fourstroke::ascend::model
