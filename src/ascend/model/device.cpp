#include "ascend/model/device.h"

#include <algorithm>

#include "ascend/model/recorder.h"
#include "ascend/model/scheduler.h"
#include "core/error.h"

namespace fourstroke::ascend::model {

Device::Device(const Chip& chip) : chip_(chip) {
  for (const Memory memory : {Memory::l1, Memory::l0a, Memory::l0b, Memory::l0c, Memory::ub, Memory::ub}) {
    locals_.push_back({name_of(memory), memory, std::vector<uint8_t>(chip.capacity(memory))});
  }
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

const std::vector<uint8_t>& Device::download(const uint8_t* allocation) {
  const Storage& storage = *storage_at(allocation);
  if (const auto gap = storage.shadow.first_unwritten(0, storage.bytes.size()); gap && !hung_) {
    log_.add({HazardKind::unwritten, "host", "download", storage.name, "the end of the launch",
              concat("no core has written byte ", *gap)});
  }
  return storage.bytes;
}

void Device::launch(const Launch& launch, const std::function<void()>& kernel) {
  if (launch.groups > chip_.cores) fail("the launch has ", launch.groups, " core groups; the chip has ", chip_.cores);
  ++launches_;
  for (uint32_t group = 0; group < launch.groups && !hung_; ++group) {
    for (Storage& storage : locals_) {
      std::fill(storage.bytes.begin(), storage.bytes.end(), Storage::kPoison);
      storage.shadow.clear();
      storage.labels = launch.labels;
    }
    GroupProgram programs;
    for (int core = launch.with_cube ? kCube : 1; core < kCores; ++core) {
      const Recorder recorder(*this, group, core, programs.at(core));
      kernel();
    }
    if (interceptor_) interceptor_(programs);
    for (const Program& program : programs) {
      statistics_.instructions += program.size();
      for (const Instruction& instruction : program) statistics_.full_barriers += instruction.pipe == Pipe::all ? 1 : 0;
    }
    hung_ = !play(programs, launches_, group, log_);
  }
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
