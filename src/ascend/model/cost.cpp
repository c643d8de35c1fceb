#include "ascend/model/cost.h"

#include <algorithm>

namespace fourstroke::ascend::model {
namespace {

/// A run of a few lanes takes a whole repeat.
double repeats_of(const Instruction& instruction) {
  constexpr uint64_t kRepeatBytes = kLanes * sizeof(float);
  uint64_t most = 0;
  for (const auto& [storage, offset, extent, use] : instruction.accesses) {
    if (use != Use::by_product) most = std::max(most, extent.count * ((extent.bytes - 1) / kRepeatBytes + 1));
  }
  return static_cast<double>(most);
}

double bytes_of(const Access& access) { return static_cast<double>(access.extent.bytes * access.extent.count); }

Cost copy_cost(const Instruction& instruction) {
  const Access& source = instruction.accesses.front();
  const Access& target = instruction.accesses.back();
  const double bytes = bytes_of(source);
  for (const Storage* storage : {source.storage, target.storage}) {
    if (storage->memory != Memory::gm) continue;
    return {static_cast<float>(bytes / kGmBytesPerCycle), kLatencyCycles, static_cast<float>(bytes),
            static_cast<float>(bytes * storage->l2_miss_rate)};
  }
  double rate = kDirectBytesPerCycle;
  if (target.storage->memory == Memory::l0a) rate = kL0aBytesPerCycle;
  if (target.storage->memory == Memory::l0b) rate = kL0bBytesPerCycle;
  return {static_cast<float>(bytes / rate)};
}

}  // namespace

Cost cost_of(const Instruction& instruction, Effort effort) {
  if (instruction.action != Action::work) return {};
  switch (instruction.pipe) {
    case Pipe::scalar:
      return {kScalarLoadCycles};
    case Pipe::matrix:
      return {static_cast<float>(kCubeStartCycles + effort.passes)};
    case Pipe::vector:
      return {static_cast<float>(effort.starts * kVectorStartCycles +
                                 effort.passes * repeats_of(instruction) * kRepeatCycles)};
    default:
      return copy_cost(instruction);
  }
}

}  // namespace fourstroke::ascend::model
