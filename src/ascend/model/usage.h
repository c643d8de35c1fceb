// A launch's timing as JSON, for any kernel. Every figure in it is an estimate.
#pragma once

#include "ascend/model/launch.h"

namespace fourstroke::ascend::model {

/// Says what a kernel waits for when it awaits a flag.
using FlagNames = std::function<std::string(int)>;

/// Such as "AIV0".
const char* core_of(int lane);
const char* job_of(int core, Pipe pipe);
std::string cause_of(int lane, int cause, const FlagNames& flag_names);

/// For each pipe that has worked: its share of the time, and its stalls by cause.
std::vector<JsonObject> pipe_usage(const Timing& timing, const FlagNames& flag_names);

/// In cycles.
JsonObject json_of(const Span& span);
JsonObject timeline_json(const Chip& chip, const LaunchTiming& launch, const std::vector<JsonObject>& spans);

}  // namespace fourstroke::ascend::model
