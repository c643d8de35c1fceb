#include "ascend/model/hazard.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace fourstroke::ascend::model {

const char* name_of(HazardKind kind) {
  constexpr std::array kNames{"race",          "overwritten",   "unwritten",   "overflow",
                              "misaligned",    "bad_parameter", "deadlock",    "mode_mismatch",
                              "flag_overflow", "flag_leftover", "unsupported", "softmax_tiling"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string Hazard::text() const {
  return concat(name_of(kind), " at ", source, " (", core, ", ", pipe, ", ", buffer, "): ", message);
}

void HazardLog::add(Hazard hazard) {
  const auto place = [](const Hazard& h) { return h.buffer.substr(0, h.buffer.find('[')); };
  const auto same = [&](const Hazard& known) {
    return known.kind == hazard.kind && known.source == hazard.source && place(known) == place(hazard);
  };
  if (std::none_of(hazards_.begin(), hazards_.end(), same)) hazards_.push_back(std::move(hazard));
}

}  // namespace fourstroke::ascend::model
