#include "ascend/model/device.h"

#include <algorithm>

#include "ascend/model/recorder.h"
#include "ascend/model/scheduler.h"
#include "core/error.h"

namespace fourstroke::ascend::model {

Device::Device(const Chip& chip, std::optional<Sample> sample) : chip_(chip), sample_(sample) {
  for (const Memory memory : {Memory::l1, Memory::l0a, Memory::l0b, Memory::l0c, Memory::ub, Memory::ub}) {
    locals_.push_back({name_of(memory), memory, std::vector<uint8_t>(sample ? 0 : chip.capacity(memory)), false,
                       chip.capacity(memory)});
  }
  for (const char* name : {"L0A_MX", "L0B_MX"})
    locals_.push_back({name, Memory::l1, std::vector<uint8_t>(chip.capacity(Memory::l0a) / 16)});
}

uint8_t* Device::upload(const std::string& name, std::vector<uint8_t> bytes) {
  bytes.reserve(bytes.size() + 1);  // So that even an empty allocation has an address of its own.
  allocations_.push_back({"GM " + name, Memory::gm, std::move(bytes), true});
  return allocations_.back().bytes.data();
}

uint8_t* Device::allocate(const std::string& name, uint64_t bytes) {
  uint8_t* address = upload(name, std::vector<uint8_t>(bytes, Storage::kPoison));
  allocations_.back().input = false;
  return address;
}

uint8_t* Device::reserve(const std::string& name, uint64_t bytes, bool input) {
  uint8_t* address = upload(name, {});
  allocations_.back().size = bytes;
  allocations_.back().input = input;
  return address;
}

const std::vector<uint8_t>& Device::download(const uint8_t* allocation) {
  const Storage& storage = *storage_at(allocation);
  if (const auto gap = storage.shadow.first_unwritten(0, storage.bytes.size()); gap && !hung_) {
    log_.add({HazardKind::unwritten, "host", "download", storage.name, "the end of the launch",
              concat("no core has written byte ", *gap)});
  }
  return storage.bytes;
}

std::optional<size_t> Device::record(const Launch& launch, uint32_t group, const std::function<void()>& kernel,
                                     GroupProgram& programs) {
  std::optional<size_t> whole_tiles;
  for (int core = launch.with_cube ? kCube : 1; core < kCores; ++core) {
    Recorder recorder(*this, group, core, programs.at(core));
    try {
      kernel();
    } catch (const Recorder::Enough&) {
      ++statistics_.cut_programs;
      whole_tiles = std::min(whole_tiles.value_or(SIZE_MAX), recorder.tiles - kTileRing);
    }
  }
  return whole_tiles;
}

LaunchTiming Device::launch(const Launch& launch, const std::function<void()>& kernel) {
  if (launch.groups > chip_.cores) fail("the launch has ", launch.groups, " core groups; the chip has ", chip_.cores);
  Performance performance{.launch = ++launches_,
                          .bandwidth = {kL2BytesPerCycle * chip_.cores / launch.sharers,
                                        chip_.hbm_gb_per_s / chip_.gigahertz / launch.sharers}};
  // A later launch would read what the groups outside the sample have written.
  if (sample_) performance.checked_instructions = launches_ == 1 ? sample_->checked_instructions : 0;
  LaunchTiming slowest;
  for (uint32_t group = 0; group < launch.groups && !hung_; ++group) {
    if (sample_ && group != (launches_ == 1 ? sample_->group : 0)) continue;
    for (Storage& storage : locals_) {
      std::fill(storage.bytes.begin(), storage.bytes.end(), Storage::kPoison);
      storage.shadow.clear();
      if (storage.name == name_of(storage.memory)) storage.labels = launch.labels;
    }
    GroupProgram programs;
    performance.group = group;
    performance.whole_tiles = record(launch, group, kernel, programs);
    if (interceptor_) interceptor_(programs);
    for (const Program& program : programs) {
      statistics_.instructions += program.size();
      for (const Instruction& instruction : program) statistics_.full_barriers += instruction.pipe == Pipe::all ? 1 : 0;
    }
    std::optional<Timing> timing = play(programs, performance, log_);
    hung_ = !timing;
    if (timing && timing->cycles >= slowest.timing.cycles)
      slowest = {group, std::move(*timing), performance.whole_tiles};
  }
  return slowest;
}

Storage* Device::storage_at(const uint8_t* address) {
  const std::less_equal<> not_after;
  for (Storage& storage : allocations_) {
    const uint8_t* begin = storage.bytes.data();
    if (not_after(begin, address) && not_after(address, begin + storage.bytes.size())) return &storage;
  }
  return nullptr;
}

Storage& Device::local(Memory memory, int core) {
  return locals_.at(static_cast<size_t>(memory) - 1 + (memory == Memory::ub && core == 2 ? 1 : 0));
}

}  // namespace fourstroke::ascend::model
