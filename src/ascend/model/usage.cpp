#include "ascend/model/usage.h"

namespace fourstroke::ascend::model {

const char* job_of(int core, Pipe pipe) {
  switch (pipe) {
    case Pipe::vector:
      return "vector arithmetic";
    case Pipe::matrix:
      return "matrix products";
    case Pipe::mte1:
      return "loads from L1 to L0";
    case Pipe::mte2:
      return core == kCube ? "loads from GM to L1" : "loads from GM to UB";
    case Pipe::mte3:
      return "stores from UB";
    case Pipe::fix:
      return "stores from L0C";
    default:
      return "scalar work";
  }
}

const char* core_of(int lane) { return std::array{"AIC", "AIV0", "AIV1"}.at(lane / kPipes); }

std::string cause_of(int lane, int cause, const FlagNames& flag_names) {
  return cause < kBusyPipe ? flag_names(cause) : job_of(lane / kPipes, static_cast<Pipe>(cause - kBusyPipe));
}

std::vector<JsonObject> pipe_usage(const Timing& timing, const FlagNames& flag_names) {
  const double cycles = std::max(timing.cycles, 1.0);
  std::vector<JsonObject> pipes;
  for (int lane = 0; lane < kLanesInGroup; ++lane) {
    if (timing.busy.at(lane) == 0) continue;
    JsonObject stalls;
    for (int cause = 0; cause < kCauses; ++cause) {
      if (const double stalled = timing.stalls.at(lane).at(cause); stalled > 0)
        stalls.add(cause_of(lane, cause, flag_names), stalled / cycles);
    }
    JsonObject& pipe = pipes.emplace_back().add("core", core_of(lane)).add("pipe", name_of(pipe_of(lane)));
    pipe.add("job", job_of(lane / kPipes, pipe_of(lane)))
        .add("utilization", timing.busy.at(lane) / cycles)
        .add("stalls", stalls);
  }
  return pipes;
}

JsonObject json_of(const Span& span) {
  JsonObject json;
  json.add("core", core_of(span.lane)).add("pipe", name_of(pipe_of(span.lane)));
  return json.add("begin", std::lround(span.begin)).add("end", std::lround(span.end));
}

JsonObject timeline_json(const Chip& chip, const LaunchTiming& launch, const std::vector<JsonObject>& spans) {
  return JsonObject().add("group", launch.group).add("cycles_per_us", chip.cycles_per_us()).add("spans", spans);
}

}  // namespace fourstroke::ascend::model
