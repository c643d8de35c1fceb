#include "ascend/model/api/sync.h"

#include "ascend/model/api/arch3510.h"
#include "ascend/model/call.h"

namespace fourstroke::ascend::model {
namespace {

Call event_call(const char* name, Action action, Pipe from, Pipe to, uint16_t id, Site site) {
  Call call(name, action == Action::set ? from : to, site);
  call.instruction().action = action;
  call.instruction().signal = {Signal::kEvent, id, from, to};
  return call;
}

void flag_call(const char* name, Action action, uint8_t mode, Pipe pipe, uint16_t id, Site site) {
  const bool sets = action == Action::set;
  // The 910B ignores a wait's mode and pipe, and stalls the whole core.
  const bool stalls_core = !sets && !Core::current().group.launch.device.chip().has_direct_paths();
  Call call(name, stalls_core ? Pipe::scalar : pipe, site);
  call.instruction().action = action;
  call.instruction().signal = {stalls_core || (!sets && mode != 4) ? Signal::kAnyMode : mode, id};
  if (mode == 4) call.require_950("mode 4");
  call.require_between("flagId", id, 0, mode == 4 && call.core().index == kCube ? 31 : 15);
  call.require(pipe != Pipe::all, HazardKind::bad_parameter, "cannot name PIPE_ALL");
  if (sets) {
    call.require(mode <= 2 || mode == 4, HazardKind::bad_parameter, "has mode ", int{mode}, "; expected 0, 1, 2 or 4");
    call.require(mode < 2 || call.launch().cores.mixed(), HazardKind::unsupported, "needs a mixed kernel in this mode");
    call.require(pipe != Pipe::scalar || mode == 4, HazardKind::bad_parameter, "can name PIPE_S in mode 4 only");
  }
  call.issue();
}

}  // namespace

Identity identity() {
  const Core& core = Core::current();
  const Cores& cores = core.group.launch.asked.cores;
  const int64_t group = core.group.number;
  if (cores.kind == KernelKind::vector) return {cores.blocks, 2 * group + core.index - 1, 1, 0, false};
  if (cores.kind == KernelKind::mixed_1_2 && core.index != kCube)
    return {cores.blocks, group, 2, core.index - 1, false};
  return {cores.blocks, group, 1, 0, core.index == kCube};
}

void signal_event(const char* name, Action action, Pipe from, Pipe to, uint16_t id, Site site) {
  event_call(name, action, from, to, id, site).issue();
}

void event(Action action, int pipes, int32_t id, Site site) {
  const auto from = static_cast<Pipe>(pipes / kPipes), to = static_cast<Pipe>(pipes % kPipes);
  if (from == to) return action == Action::set ? barrier(from, site) : void();
  Call call = event_call(action == Action::set ? "SetFlag" : "WaitFlag", action, from, to, id, site);
  // Without a TPipe, 6 and 7 are the system's.
  call.require_between("eventID", id, 0, call.core().pipe_state.pipe != nullptr ? 7 : 5);
  call.issue();
}

void cross_core_flag(Action action, uint8_t mode, Pipe pipe, uint16_t id, Site site) {
  flag_call(action == Action::set ? "CrossCoreSetFlag" : "CrossCoreWaitFlag", action, mode, pipe, id, site);
}

void barrier(Pipe pipe, Site site) {
  Call call("PipeBarrier", pipe, site);
  call.instruction().action = Action::barrier;
  call.require(pipe != Pipe::scalar, HazardKind::bad_parameter, "cannot name PIPE_S");
  call.issue();
}

/// With the flags that the vendor's takes, so that a kernel which uses them too collides with it here as well.
void sync_all(bool vector_cores_only, Site site) {
  constexpr uint16_t kCubeCores = 11, kArrived = 12, kReleased = 13, kVectorCoresOnly = 14;
  const auto set = [&](uint8_t mode, Pipe pipe, uint16_t id) {
    flag_call("SyncAll", Action::set, mode, pipe, id, site);
  };
  const auto wait = [&](uint8_t mode, uint16_t id) {
    flag_call("SyncAll", Action::wait, mode, Pipe::scalar, id, site);
  };
  const bool on_cube = identity().is_cube;
  if (vector_cores_only && on_cube) return;
  barrier(Pipe::all, site);
  if (vector_cores_only) {
    set(0, Pipe::mte3, kVectorCoresOnly);
    wait(0, kVectorCoresOnly);
  } else if (on_cube) {
    wait(2, kArrived);
    set(0, Pipe::fix, kCubeCores);
    wait(0, kCubeCores);
    set(2, Pipe::fix, kReleased);
  } else {
    set(2, Pipe::mte3, kArrived);
    wait(2, kReleased);
  }
}

/// It orders what the other form does, so only its counters need a look.
void sync_all_in_software(const Address& counters, int32_t cores, Site site) {
  const Identity own = identity();
  if (own.is_cube) return;
  const int64_t all = own.blocks * own.vector_cores;
  Call call("SyncAll", Pipe::mte2, site);
  call.require_modelled(cores == 0 || cores == all, "only some of the cores");
  const uint8_t* first = call.operand(Use::read, Memory::gm, counters, {static_cast<uint64_t>(all) * kBlockBytes});
  call.require(first == nullptr || first[0] == 0, HazardKind::bad_parameter,
               "needs its workspace in GM filled with zeros");
  sync_all(true, site);
}

void reset_modes() {
  Modes& modes = Core::current().modes;
  modes = {.saturates = modes.saturates};
}

bool& saturates() { return Core::current().modes.saturates; }

void charge_scalar_work(uint32_t operations, uint32_t divisions) {
  Core::current().scalar_cycles += operations + divisions * kDivisionCycles;
}

}  // namespace fourstroke::ascend::model
