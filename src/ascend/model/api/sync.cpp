#include "ascend/model/api/sync.h"

#include "ascend/model/recorder.h"

namespace fourstroke::ascend::model {

bool on_cube_core() { return Recorder::current().core == kCube; }

void event(Action action, int pipes, int32_t id, Site site) {
  const auto from = static_cast<Pipe>(pipes / kPipes);
  const auto to = static_cast<Pipe>(pipes % kPipes);
  Call call(action == Action::set ? "SetFlag" : "WaitFlag", action == Action::set ? from : to, site);
  call.instruction().action = action;
  call.instruction().signal = {Signal::kEvent, static_cast<uint16_t>(id), from, to};
  call.require_between("eventID", id, 0, 5);  // 6 and 7 are the system's.
  call.issue();
}

void cross_core_flag(Action action, uint8_t mode, Pipe pipe, uint16_t id, Site site) {
  const bool sets = action == Action::set;
  // The 910B ignores a wait's mode and pipe, and stalls the whole core.
  const bool stalls_core = !sets && !Recorder::current().device.chip().has_direct_paths();
  Call call(sets ? "CrossCoreSetFlag" : "CrossCoreWaitFlag", stalls_core ? Pipe::scalar : pipe, site);
  call.instruction().action = action;
  call.instruction().signal = {stalls_core ? uint8_t{2} : mode, id};
  if (mode == 4) call.require_direct_paths("mode 4");
  call.require_between("flagId", id, 0, mode == 4 && call.core() == kCube ? 31 : 15);
  call.require(pipe != Pipe::all, HazardKind::bad_parameter, "cannot name PIPE_ALL");
  if (sets) {
    call.require(mode == 2 || mode == 4, HazardKind::unsupported, "is modelled for modes 2 and 4 only");
    call.require(pipe != Pipe::scalar || mode == 4, HazardKind::bad_parameter, "can name PIPE_S in mode 4 only");
  }
  call.issue();
}

void barrier(Pipe pipe, Site site) {
  Call call("PipeBarrier", pipe, site);
  call.instruction().action = Action::barrier;
  call.require(pipe != Pipe::scalar, HazardKind::bad_parameter, "cannot name PIPE_S");
  call.issue();
}

}  // namespace fourstroke::ascend::model

int64_t AscendC::GetBlockIdx() {
  const model::Recorder& recorder = model::Recorder::current();
  return recorder.core == model::kCube ? recorder.group : int64_t{2} * recorder.group + recorder.core - 1;
}
