#include "ascend/simulation/profile.h"

#include "ascend/model/usage.h"

namespace fourstroke::ascend::model {
namespace {

struct FlagMeaning {
  const char* stroke;  ///< That sets it; null if it ends none.
  const char* awaited;
};

FlagMeaning meaning_of(int flag) {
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
    case kTaskReady:
    case kTaskTaken:
      return {nullptr, "the next task"};
    default:
      return {"other", "another flag"};
  }
}

std::string awaited(int flag) { return meaning_of(flag).awaited; }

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
    text = concat("No pipe is saturated: ", text, ", and waits longest for ", cause_of(lane, cause, awaited));
  }
  if (plan.tiling.cores < plan.chip.cores)
    text += concat("; ", plan.tiling.cores, " of ", plan.chip.cores, " cores work");
  return text + ".";
}

struct Stroke {
  const char* name = "other";
  uint64_t tile = 0;
};

/// For each stretch of a core's program between two of its flags: the stroke that the next flag ends.
std::vector<Stroke> strokes_of(const std::vector<FlagSet>& flags, uint32_t planes) {
  std::vector<Stroke> strokes(flags.size() + 1);
  std::map<int, uint64_t> sets;
  for (size_t index = 0; index < flags.size(); ++index) {
    const int id = flags[index].id, flag = id % kSecondVectorCore;
    strokes[index] = {meaning_of(flag).stroke,
                      sets[id]++ / (flag == kProductsReady || flag == kProductsFree ? planes : 1)};
  }
  for (size_t index = flags.size(); index-- > 0;) {
    if (strokes[index].name == nullptr) strokes[index] = strokes[index + 1];
  }
  return strokes;
}

}  // namespace

void add_profile(JsonObject& json, const KernelPlan& plan, const Simulation& simulation) {
  const double us = std::max(simulation.estimated_us, kLaunchUs);
  const double memory_share = plan.roofline.hbm_bytes / (us * plan.chip.hbm_gb_per_s * 1e3);
  json.add("estimated_us", simulation.estimated_us).add("cube_peak_share", plan.cube_floor_us() / us);
  json.add("memory_bandwidth_share", memory_share).add("bottleneck", bottleneck(plan, simulation, memory_share));
  json.add("tiles", simulation.tiles).add("played_tiles", simulation.played_tiles);
  json.add("pipes", pipe_usage(simulation.attention.timing, awaited));
}

JsonObject timeline_of(const KernelPlan& plan, const Simulation& simulation) {
  const Timing& timing = simulation.attention.timing;
  std::vector<std::vector<Stroke>> strokes;
  for (const std::vector<FlagSet>& flags : timing.flags) strokes.push_back(strokes_of(flags, plan.workload.planes()));
  std::vector<JsonObject> spans;
  for (const Span& span : timing.spans) {
    const Stroke& stroke = strokes[span.lane / kPipes][span.stretch];
    spans.push_back(json_of(span).add("stroke", stroke.name).add("tile", stroke.tile));
  }
  return timeline_json(plan.chip, simulation.attention, spans);
}

}  // namespace fourstroke::ascend::model
