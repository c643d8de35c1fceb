#include "ascend/model/scheduler.h"

#include "ascend/model/device.h"
#include "core/interruption.h"

namespace fourstroke::ascend::model {

Scheduler::Scheduler(RunningLaunch& launch, uint32_t group)
    : launch_(launch),
      group_(group),
      timeline_(launch.bandwidth, launch.asked.spans_by_lines),
      unjudged_from_(launch.asked.sample ? launch.asked.sample->checked_instructions : UINT64_MAX) {}

void Scheduler::add(int core, Instruction&& instruction) {
  cores_.at(core).program.push_back(std::move(instruction));
  ++cores_.at(core).added;
}

bool Scheduler::play() {
  bool any = false;
  for (bool moved = true; moved; any |= moved) {
    moved = false;
    for (int lane = 0; lane < kLanesInGroup; ++lane) moved |= advance(lane);
    for (int core = 0; core < kCores; ++core) moved |= dispatch(core);
  }
  return any;
}

/// What is certain once everything that the lane has started is over.
Clock Scheduler::when_finished(int lane) const {
  Clock clock = lanes_.at(lane).known;
  clock.steps.at(lane) = lanes_.at(lane).started;
  if (pipe_of(lane) == Pipe::scalar) clock.steps.at(stores_of(lane / kPipes)) = lanes_.at(lane).started;
  return clock;
}

Visit Scheduler::next_visit(int lane, const Instruction& instruction) const {
  return {instruction.name,
          instruction.site,
          launch_.number,
          launch_.asked.stream,
          group_,
          lanes_.at(lane).started + 1,
          lane};
}

/// The scalar unit queues instructions in program order, until one stalls the whole core.
bool Scheduler::dispatch(int core) {
  std::deque<Instruction>& program = cores_.at(core).program;
  const size_t before = program.size();
  for (; !program.empty(); program.pop_front()) {
    Instruction& next = program.front();
    const bool stalls = next.pipe == Pipe::scalar || next.pipe == Pipe::all;
    if (!(stalls ? try_on_scalar_unit(core, next) : try_queue(core, next))) break;
  }
  return program.size() != before;
}

/// The instruction runs at once if it can, so that a kernel that lacks a wait mostly still gets its values.
bool Scheduler::try_queue(int core, Instruction& instruction) {
  const int index = lane_of(core, instruction.pipe);
  Lane& lane = lanes_.at(index);
  if (launch_.device.chip().has_short_queues() &&
      (instruction.pipe == Pipe::mte1 || instruction.pipe == Pipe::matrix)) {
    if (lane.queue.size() == kCubeQueueDepth) return false;
    timeline_.hold(core, lane.starts.at((lane.started + lane.queue.size()) % kCubeQueueDepth), instruction.pipe);
  }
  const Issue issued = timeline_.issue(core, instruction);
  lane.queue.push_back({std::move(instruction), cores_.at(core).fence, issued});
  if (lane.queue.size() == 1) advance(index);
  return true;
}

bool Scheduler::try_on_scalar_unit(int core, const Instruction& instruction) {
  const int scalar = lane_of(core, Pipe::scalar);
  std::optional<Issue>& issued = cores_.at(core).issued;
  const Issue now = issued ? *issued : issued.emplace(timeline_.issue(core, instruction));
  if (instruction.takes_turn || (instruction.auto_synced && !try_auto_sync(core, instruction.accesses.front())))
    return false;
  if (!(instruction.pipe == Pipe::all ? try_drain(core) : try_execute(scalar, instruction, now))) return false;
  issued.reset();
  Lane& lane = lanes_.at(scalar);
  lane.known.steps.at(scalar) = lane.started;
  if (instruction.auto_synced) lane.known.steps.at(stores_of(core)) = lane.started;
  cores_.at(core).fence = std::make_shared<Clock>(lane.known);
  return true;
}

bool Scheduler::try_drain(int core) {
  for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane) {
    if (!lanes_.at(lane).queue.empty()) return false;
  }
  for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane)
    launch_.order.merge(lanes_.at(lane_of(core, Pipe::scalar)).known, when_finished(lane));
  timeline_.drain(core);
  ++cores_.at(core).executed;
  ++launch_.device.statistics().full_barriers;
  return true;
}

/// Does what the compiler's inserted events do: the scalar unit waits for the pipes that its access depends on.
bool Scheduler::try_auto_sync(int core, const Access& access) {
  const auto touches = [&](const Queued& queued) {
    const std::vector<Access>& all = queued.instruction.accesses;
    return std::any_of(all.begin(), all.end(), [&](const Access& other) {
      const uint64_t end = other.offset + (other.extent.count - 1) * other.extent.stride + other.extent.bytes;
      return other.storage == access.storage && other.offset <= access.offset && access.offset < end;
    });
  };
  for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane) {
    if (std::any_of(lanes_.at(lane).queue.begin(), lanes_.at(lane).queue.end(), touches)) return false;
  }
  Clock& known = lanes_.at(lane_of(core, Pipe::scalar)).known;
  for (const Visit& earlier : access.storage->shadow.dependences(access)) {
    const bool own = earlier.launch == launch_.number && earlier.group == group_ && earlier.lane / kPipes == core;
    if (!own || earlier.step <= known.steps.at(earlier.lane)) continue;
    launch_.order.merge(known, when_finished(earlier.lane));
    timeline_.hold(core, timeline_.done(earlier.lane), pipe_of(earlier.lane));
  }
  return true;
}

bool Scheduler::advance(int index) {
  Lane& lane = lanes_.at(index);
  const size_t before = lane.queue.size();
  for (; !lane.queue.empty(); lane.queue.pop_front()) {
    const auto& [instruction, fence, issued] = lane.queue.front();
    if (fence != lane.fence) launch_.order.merge(lane.known, *(lane.fence = fence));
    timeline_.start(index, issued);
    if (!try_execute(index, instruction, issued)) break;
  }
  return lane.queue.size() != before;
}

bool Scheduler::try_execute(int index, const Instruction& instruction, const Issue& issued) {
  Lane& lane = lanes_.at(index);
  const Visit visit = next_visit(index, instruction);
  const Signal& signal = instruction.signal;
  if (instruction.action == Action::wait) {
    const std::optional<Stamp> stamp = launch_.flags.try_wait(signal, visit, lane.known);
    if (!stamp) return false;
    timeline_.wait(index, signal, *stamp);
  }
  lane.starts.at(lane.started++ % kCubeQueueDepth) = timeline_.now(index);
  ++cores_.at(index / kPipes).executed;
  if (instruction.action == Action::set)
    launch_.flags.set(signal, visit, when_finished(index), timeline_.set(index, signal, issued));
  if (const auto& sample = launch_.asked.sample; sample && instruction.sets_flag() && index / kPipes == 1)
    tiles_ += signal.id == sample->tile_flag ? 1 : 0;
  if (instruction.action == Action::work) timeline_.work(index, instruction, issued);
  if (executed_++ < unjudged_from_) {
    const Clock& clock = pipe_of(index) == Pipe::scalar ? when_finished(index) : lane.known;
    for (const Access& access : instruction.accesses) judge(access, visit, clock, launch_.order, launch_.device.log());
  }
  if (executed_ % 16 == 0) throw_if_interrupted();
  if (instruction.compute) instruction.compute();
  // Where the compiler puts the barriers, each instruction is taken to have one.
  const bool has_barrier =
      instruction.action == Action::barrier || (instruction.pipe == Pipe::vector && instruction.auto_synced);
  if (has_barrier) timeline_.drain_lane(index);
  if (has_barrier || instruction.completes_in_order) lane.known = when_finished(index);
  return true;
}

std::optional<int> Scheduler::next_in_turn() const {
  std::optional<int> first;
  for (int core = 0; core < kCores; ++core) {
    if (!stalled(core) || !cores_.at(core).program.front().takes_turn) continue;
    if (!first || timeline_.now(core * kPipes) < timeline_.now(*first * kPipes)) first = core;
  }
  return first;
}

std::optional<double> Scheduler::awaits_turn() const {
  const std::optional<int> core = next_in_turn();
  return core ? std::optional(timeline_.now(*core * kPipes)) : std::nullopt;
}

void Scheduler::grant_turn() {
  if (const std::optional<int> core = next_in_turn()) cores_.at(*core).program.front().takes_turn = false;
}

const Instruction* Scheduler::stuck_wait(int lane) const {
  const std::deque<Queued>& queue = lanes_.at(lane).queue;
  const int core = lane / kPipes;
  const Instruction* next = !queue.empty()                                   ? &queue.front().instruction
                            : stalled(core) && pipe_of(lane) == Pipe::scalar ? &cores_.at(core).program.front()
                                                                             : nullptr;
  return next != nullptr && next->action == Action::wait && next->pipe == pipe_of(lane) ? next : nullptr;
}

void Scheduler::report_deadlock() {
  // An event whose set stands behind another stuck wait is only a symptom, unless all of the core's waits are such.
  const auto is_symptom = [&](int core, const Signal& signal) {
    const std::deque<Queued>& setter = lanes_.at(lane_of(core, signal.from)).queue;
    return signal.mode == Signal::kEvent && std::any_of(setter.begin(), setter.end(), [&](const Queued& queued) {
             const Instruction& set = queued.instruction;
             return set.action == Action::set && set.signal.mode == signal.mode && set.signal.to == signal.to &&
                    set.signal.id == signal.id;
           });
  };
  for (int core = 0; core < kCores; ++core) {
    std::vector<int> causes, symptoms;
    for (int lane = core * kPipes; lane < (core + 1) * kPipes; ++lane) {
      if (const Instruction* wait = stuck_wait(lane))
        (is_symptom(core, wait->signal) ? symptoms : causes).push_back(lane);
    }
    for (const int lane : causes.empty() ? symptoms : causes)
      launch_.flags.report_stuck(stuck_wait(lane)->signal, next_visit(lane, *stuck_wait(lane)));
  }
}

}  // namespace fourstroke::ascend::model
