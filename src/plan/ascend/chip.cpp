#include "plan/ascend/chip.h"

#include <algorithm>
#include <tuple>

#include "core/error.h"

namespace fourstroke::ascend {

std::string target_of(const Chip& chip) { return std::string("ascend-").append(chip.name); }

const Chip& chip_of_target(std::string_view target) {
  std::string names;
  for (const Chip& chip : kChips) {
    if (target_of(chip) == target) return chip;
    names.append(names.empty() ? "" : ", ").append(target_of(chip));
  }
  fail("target is '", target, "'; expected an Ascend chip: ", names);
}

int architecture_of(std::string_view soc) {
  if (soc.starts_with("Ascend950")) return 3510;
  // A plain "Ascend910B" is a part of the generation before.
  return (soc.starts_with("Ascend910B") && soc != "Ascend910B") || soc.starts_with("Ascend910_93") ? 2201 : 0;
}

Chip chip_of_part(std::string_view soc, uint32_t cores) {
  const auto likeness = [&](const Chip& chip) {
    const auto shared = std::mismatch(soc.begin(), soc.end(), chip.soc.begin(), chip.soc.end()).first - soc.begin();
    return std::tuple(shared, chip.cores == cores);
  };
  const auto less_alike = [&](const Chip& a, const Chip& b) { return likeness(a) < likeness(b); };
  Chip chip = *std::max_element(kChips.begin(), kChips.end(), less_alike);
  chip.cores = cores;
  return chip;
}

}  // namespace fourstroke::ascend
