#include "ascend/model/group.h"

#include <atomic>
#include <utility>

#include "ascend/model/device.h"

namespace fourstroke::ascend::model {
namespace {

thread_local Core* current_core = nullptr;
std::atomic<const char*> latest_file = "";
std::atomic<uint32_t> latest_line = 0;

}  // namespace

Core::Core(Group& owner, int place, const std::function<void()>& kernel)
    : group(owner), index(place), coroutine_([this, &kernel] {
        current_core = this;
        kernel();
      }) {
  modes.saturates = group.launch.device.chip().generation == Generation::a5;
}

Core& Core::current() {
  if (current_core == nullptr) fail("the Ascend C API was called outside a launch");
  return *current_core;
}

Site Core::latest_call() { return Site(latest_file, latest_line); }

void Core::set_latest_call(Site site) {
  latest_file.store(site.file, std::memory_order_relaxed);
  latest_line.store(site.line, std::memory_order_relaxed);
}

Place Core::place(const char* call, Site site, Pipe pipe) const {
  return {call, site, core_name(group.number, index), name_of(pipe)};
}

void Core::report(HazardKind kind, const Place& place, std::string buffer, std::string message,
                  std::optional<Place> other, std::string remedy) {
  if (coroutine_.unwinding()) return;
  group.launch.device.log().add(
      {place, kind, std::move(buffer), std::move(message), std::move(other), std::move(remedy)});
}

void Core::halt() {
  group.launch.halted = true;
  for (;;) coroutine_.yield();
}

/// An event is one bit. The vendor's own queues set an id again as soon as its wait is in the program, so the order of
/// the program is what counts.
void Core::check_event(const Instruction& instruction) {
  const Signal& signal = instruction.signal;
  auto& [count, first] = raised_[{signal.from, signal.to, signal.id}];
  count += instruction.action == Action::set ? 1 : -1;
  if (instruction.action != Action::set) return;
  if (count > 1) {
    report(HazardKind::flag_overflow, place(instruction.name, instruction.site, instruction.pipe), name_of(signal),
           concat("it is one bit, and no wait has taken the set at ", name_of(first)),
           place(instruction.name, first, instruction.pipe));
  }
  first = instruction.site;
}

void Core::add(Instruction&& instruction) {
  const Interceptor& interceptor = group.launch.device.interceptor();
  if (coroutine_.unwinding() || (interceptor && !interceptor(instruction))) return;
  set_latest_call(instruction.site);
  const bool signals = instruction.action == Action::set || instruction.action == Action::wait;
  if (signals && instruction.signal.mode == Signal::kEvent) check_event(instruction);
  // A TPipe's destructor waits and has a barrier, and an exception from yield() must not start there.
  const bool may_yield = instruction.action == Action::work || instruction.action == Action::set;
  instruction.issue_cycles += static_cast<float>(std::exchange(scalar_cycles, 0));
  group.scheduler.add(index, std::move(instruction));
  ++group.launch.device.statistics().instructions;
  // A loop of nothing but waits and barriers has to yield too, or its program would fill the memory.
  if (++since_turn_ >= (may_yield ? 1 : 2) * kInstructionsATurn) {
    since_turn_ = 0;
    coroutine_.yield();
  }
}

void Core::catch_up() {
  for (group.scheduler.play(); group.scheduler.stalled(index) && !coroutine_.unwinding();) coroutine_.yield();
}

void Core::await_pipe(Pipe pipe) {
  for (catch_up(); !group.scheduler.idle(lane_of(index, pipe)) && !coroutine_.unwinding();) {
    coroutine_.yield();
  }
}

Group::Group(RunningLaunch& running, uint32_t place, const std::function<void()>& kernel)
    : launch(running), number(place), scheduler(running, place) {
  const Launch& asked = launch.asked;
  const Chip& chip = launch.device.chip();
  const auto add = [&](const char* name, Memory memory, uint64_t size, const std::vector<Label>& labels) {
    locals_.push_back(
        {name, memory, std::vector<uint8_t>(asked.sample ? 0 : size, Storage::kPoison), false, size, 1, labels});
    locals_.back().lenient = asked.lenient;
  };
  for (const Memory memory : {Memory::l1, Memory::l0a, Memory::l0b, Memory::l0c, Memory::ub, Memory::ub})
    add(name_of(memory), memory,
        asked.cores.mixed() ? chip.capacity(memory) : chip.size(memory) - chip.kept_by_system(memory), asked.labels);
  add("BT", Memory::l1, chip.generation == Generation::a2 ? 1024 : 4096, {});
  for (const char* name : {"L0A_MX", "L0B_MX"}) add(name, Memory::l1, chip.size(Memory::l0a) / 16, {});
  for (int core = 0; core < kCores; ++core) {
    if (asked.cores.has(number, core)) cores_.at(core) = std::make_unique<Core>(*this, core, kernel);
  }
}

bool Group::run(bool even_if_ahead) {
  // No chip's queues hold as much as the second, so a core that is further ahead of a wait is stuck for good.
  constexpr uint64_t kFarAhead = 4096, kTooFarAhead = 65536;
  bool moved = scheduler.play();
  for (const std::unique_ptr<Core>& core : cores_) {
    if (!core || core->ended() || scheduler.stalled(core->index) || launch.halted) continue;
    if (scheduler.backlog(core->index) > (even_if_ahead ? kTooFarAhead : kFarAhead)) continue;
    const uint64_t before = launch.device.statistics().instructions;
    core->take_turn();
    moved |= core->ended() || launch.device.statistics().instructions != before;
    moved |= scheduler.play();
  }
  return moved;
}

bool Group::ended(int core) const {
  return !cores_.at(core) || (cores_.at(core)->ended() && scheduler.backlog(core) == 0);
}

Storage& Group::local(Memory memory, int core) {
  return locals_.at(static_cast<size_t>(memory) - 1 + (memory == Memory::ub && core == 2 ? 1 : 0));
}

}  // namespace fourstroke::ascend::model
