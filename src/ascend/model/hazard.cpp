#include "ascend/model/hazard.h"

#include <algorithm>

namespace fourstroke::ascend::model {
namespace {

bool operator==(Site a, Site b) { return a.line == b.line && std::string_view(a.file) == b.file; }

JsonObject json_of(const Place& place) {
  JsonObject json;
  json.add("call", place.call).add("file", place.site.file).add("line", place.site.line);
  return json.add("core", place.core).add("pipe", place.pipe);
}

}  // namespace

const char* name_of(HazardKind kind) {
  constexpr std::array kNames{"race",           "overwritten",   "unwritten",   "overflow",
                              "misaligned",     "bad_parameter", "deadlock",    "mode_mismatch",
                              "flag_overflow",  "flag_leftover", "unsupported", "softmax_tiling",
                              "use_after_free", "never_freed",   "empty_queue", "full_queue"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string Place::text() const { return concat(call, " at ", name_of(site), " (", core, ", ", pipe, ")"); }

std::string Hazard::text() const {
  return concat(name_of(kind), " at ", source(), " (", core, ", ", pipe, ", ", buffer, "): ", message);
}

JsonObject Hazard::to_json() const {
  JsonObject json = json_of(*this);
  json.add("kind", name_of(kind)).add("buffer", buffer).add("source", source()).add("message", message);
  if (other) json.add("other", json_of(*other));
  return remedy.empty() ? json : json.add("remedy", remedy);
}

void HazardLog::add(Hazard hazard) {
  const auto place = [](const Hazard& h) { return std::string_view(h.buffer).substr(0, h.buffer.find('[')); };
  const auto same = [&](const Hazard& known) {
    return known.kind == hazard.kind && known.site == hazard.site && place(known) == place(hazard) &&
           known.remedy == hazard.remedy;
  };
  if (std::none_of(hazards_.begin(), hazards_.end(), same)) hazards_.push_back(std::move(hazard));
}

void HazardLog::forget_unwritten(Site site) {
  std::erase_if(hazards_,
                [&](const Hazard& known) { return known.kind == HazardKind::unwritten && known.site == site; });
}

}  // namespace fourstroke::ascend::model
