#include "ascend/model/profile.h"

namespace fourstroke::ascend::model {
namespace {

struct FlagMeaning {
  const char* stroke;  ///< That sets it.
  const char* awaited;
};

FlagMeaning meaning_of(uint8_t flag) {
  switch (flag) {
    case kScoresReady:
      return {"C1", "S from C1"};
    case kScoresFree:
      return {"V1", "a free S slot"};
    case kWeightsReady:
      return {"V1", "P from V1"};
    case kProductsReady:
      return {"C2", "PV from C2"};
    case kProductsFree:
      return {"V2", "a free PV slot"};
    case kWidenedReady:
      return {"V0", "K and V from V0"};
    default:
      return {"other", "another flag"};
  }
}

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

Pipe pipe_of(int lane) { return static_cast<Pipe>(lane % kPipes); }
const char* core_of(int lane) { return std::array{"AIC", "AIV0", "AIV1"}.at(lane / kPipes); }

std::string cause_of(int lane, int cause) {
  return cause < kBusyPipe ? meaning_of(cause).awaited : job_of(lane / kPipes, static_cast<Pipe>(cause - kBusyPipe));
}

std::string percent(double share) { return concat(std::lround(100 * share), "%"); }

std::string bottleneck(const KernelPlan& plan, const Simulation& simulation, double memory_share) {
  const Timing& timing = simulation.attention.timing;
  if (timing.cycles == 0) return "Nothing ran to its end.";
  if (simulation.estimated_us < 2 * kLaunchUs)
    return concat("The launch takes ", percent(kLaunchUs / simulation.estimated_us), " of the time.");
  constexpr double kSaturated = 0.8;
  if (memory_share > kSaturated) return concat("HBM runs at ", percent(memory_share), " of its bandwidth.");
  const auto lane = static_cast<int>(std::max_element(timing.busy.begin(), timing.busy.end()) - timing.busy.begin());
  const double busy = timing.busy.at(lane) / timing.cycles;
  std::string text = concat(core_of(lane), " ", name_of(pipe_of(lane)), " (", job_of(lane / kPipes, pipe_of(lane)),
                            ") is busy ", percent(busy), " of the time");
  if (busy < kSaturated) {
    const auto& stalls = timing.stalls.at(lane);
    const auto cause = static_cast<int>(std::max_element(stalls.begin(), stalls.end()) - stalls.begin());
    text = concat("No pipe is saturated: ", text, ", and waits longest for ", cause_of(lane, cause));
  }
  if (plan.tiling.cores < plan.chip.cores)
    text += concat("; ", plan.tiling.cores, " of ", plan.chip.cores, " cores work");
  return text + ".";
}

}  // namespace

void add_profile(JsonObject& json, const KernelPlan& plan, const Simulation& simulation) {
  const Timing& timing = simulation.attention.timing;
  const double cycles = std::max(timing.cycles, 1.0);
  std::vector<JsonObject> pipes;
  for (int lane = 0; lane < kLanesInGroup; ++lane) {
    if (timing.busy.at(lane) == 0) continue;
    JsonObject stalls;
    for (int cause = 0; cause < kCauses; ++cause) {
      if (const double stalled = timing.stalls.at(lane).at(cause); stalled > 0)
        stalls.add(cause_of(lane, cause), stalled / cycles);
    }
    pipes.emplace_back().add("core", core_of(lane)).add("pipe", name_of(pipe_of(lane)));
    pipes.back()
        .add("job", job_of(lane / kPipes, pipe_of(lane)))
        .add("utilization", timing.busy.at(lane) / cycles)
        .add("stalls", stalls);
  }
  const double us = std::max(simulation.estimated_us, kLaunchUs);
  const double memory_share = plan.roofline.hbm_bytes / (us * plan.chip.hbm_gb_per_s * 1e3);
  json.add("estimated_us", simulation.estimated_us).add("cube_peak_share", plan.cube_floor_us() / us);
  json.add("memory_bandwidth_share", memory_share).add("bottleneck", bottleneck(plan, simulation, memory_share));
  json.add("tiles", simulation.tiles).add("played_tiles", simulation.attention.whole_tiles.value_or(simulation.tiles));
  json.add("pipes", pipes);
}

JsonObject timeline_of(const KernelPlan& plan, const Simulation& simulation) {
  std::vector<JsonObject> spans;
  for (const Span& span : simulation.attention.timing.spans) {
    spans.emplace_back().add("core", core_of(span.lane)).add("pipe", name_of(pipe_of(span.lane)));
    spans.back().add("stroke", meaning_of(span.flag).stroke).add("tile", span.tile);
    spans.back().add("begin", std::lround(span.begin)).add("end", std::lround(span.end));
  }
  return JsonObject()
      .add("group", simulation.attention.group)
      .add("cycles_per_us", plan.chip.cycles_per_us())
      .add("spans", spans);
}

}  // namespace fourstroke::ascend::model
