#include "ascend/model/call.h"

namespace fourstroke::ascend::model {
namespace {

bool has_pipe(int core, Pipe pipe) {
  const bool cube_only = pipe == Pipe::matrix || pipe == Pipe::mte1 || pipe == Pipe::fix;
  return core == kCube ? pipe != Pipe::vector : !cube_only;
}

uint64_t alignment_of(Memory memory) {
  if (memory == Memory::gm) return 1;
  if (memory == Memory::l0a || memory == Memory::l0b) return 512;
  return memory == Memory::l0c ? 64 : kBlockBytes;
}

}  // namespace

Call::Call(const char* name, Pipe pipe, Site site) : core_(Core::current()), instruction_{name, site, pipe} {
  require(has_pipe(core_.index, pipe), HazardKind::unsupported, "needs a pipe that this kind of core lacks");
  instruction_.completes_in_order = pipe == Pipe::vector && on_950();
  instruction_.auto_synced = pipe == Pipe::vector && compiler_syncs();
}

bool Call::compiler_syncs() const {
  return launch().compiled.auto_sync && core_.index != kCube && core_.pipe_state.pipe != nullptr;
}

void Call::require_between(const char* name, uint64_t value, uint64_t least, uint64_t most) {
  require(least <= value && value <= most, HazardKind::bad_parameter, "has ", name, " = ", value, "; expected ", least,
          " to ", most);
}

void Call::require_950(const char* feature) {
  require(on_950(), HazardKind::unsupported, "uses ", feature, ", which the ", chip().name, " lacks");
}

void Call::require_modelled(bool holds, const char* form) const {
  if (!holds) fail<NotModelled>(name_of(instruction_.site), ": the model lacks ", instruction_.name, " with ", form);
}

uint8_t* Call::declare(Use use, Memory memory, const Address& address, const Extent& extent, uint64_t alignment) {
  about(address);
  Storage* storage = address.storage;
  if (storage == nullptr) {
    reject(HazardKind::overflow, "has a tensor that lies in no allocation");
    return nullptr;
  }
  if (address.slot != 0) check_not_freed(core_, address, instruction_.name, instruction_.site, instruction_.pipe);
  if (alignment == 0) alignment = alignment_of(memory);
  const bool writes = use != Use::read;
  require(storage->memory == memory, HazardKind::unsupported, "expects this operand in ", name_of(memory));
  require(!writes || !storage->input, HazardKind::bad_parameter, "writes to an input");
  require(address.offset % alignment == 0, HazardKind::misaligned, "starts at byte ", address.offset,
          ", which is not a multiple of ", alignment);
  require(!writes || extent.count <= 1 || extent.stride >= extent.bytes || instruction_.pipe == Pipe::vector,
          HazardKind::misaligned, "writes rows of ", extent.bytes, " bytes only ", extent.stride, " bytes apart");
  require(extent.count > 0 && extent.bytes > 0, HazardKind::bad_parameter, "has an empty operand");
  const uint64_t begin = address.offset + extent.skipped;
  const uint64_t end = begin + (extent.count - 1) * extent.stride + extent.bytes;
  const uint64_t limit = std::min<uint64_t>(address.limit, storage->size);
  require(address.offset <= limit && end <= limit, HazardKind::overflow, "runs to byte ", end, ", but its ",
          limit == address.limit ? "tensor" : "memory", " ends at ", limit);
  if (!valid_) return nullptr;
  // Other people's kernels clear their output first, or free a tile that turned out not to be needed.
  if (use == Use::write && storage->lenient && (memory == Memory::gm || address.slot != 0)) use = Use::by_product;
  instruction_.accesses.push_back({storage, begin, extent, use});
  return end <= storage->bytes.size() ? storage->bytes.data() + begin : nullptr;
}

void Call::reject(HazardKind kind, const std::string& message) {
  if (!valid_) return;
  valid_ = false;
  std::string subject = subject_.storage != nullptr ? subject_.storage->name_at(subject_.offset) : "no buffer";
  if (instruction_.action == Action::set || instruction_.action == Action::wait) subject = name_of(instruction_.signal);
  core_.report(kind, core_.place(instruction_.name, instruction_.site, instruction_.pipe), subject,
               concat(instruction_.name, " ", message));
}

/// A run shorter than a block takes as long as one.
Cost Call::copy_cost() const {
  const Access &source = instruction_.accesses.front(), &target = instruction_.accesses.back();
  const Access& limiting = target.storage->memory == Memory::gm ? target : source;
  const auto bytes = static_cast<float>(limiting.extent.bytes * limiting.extent.count);
  const auto moved =
      static_cast<double>(std::max<uint64_t>(limiting.extent.bytes, kBlockBytes) * limiting.extent.count);
  if (limiting.storage->memory == Memory::gm) {
    return {static_cast<float>(moved / kGmBytesPerCycle), kLatencyCycles, bytes,
            static_cast<float>(bytes * limiting.storage->l2_miss_rate)};
  }
  double rate = kDirectBytesPerCycle;
  if (target.storage->memory == Memory::l0a) rate = kL0aBytesPerCycle;
  if (target.storage->memory == Memory::l0b) rate = chip().costs().l0b_bytes_per_cycle;
  return {static_cast<float>(moved / rate)};
}

void Call::issue() {
  if (!valid_) return;
  const bool works = instruction_.action == Action::work;
  if (works && instruction_.cost.cycles == 0) instruction_.cost = copy_cost();
  instruction_.issue_cycles = works ? kCallCycles : kSignalCycles;
  core_.add(std::move(instruction_));
}

}  // namespace fourstroke::ascend::model
