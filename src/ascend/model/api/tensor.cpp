#include "ascend/model/api/tensor.h"

#include <cstdio>
#include <cstring>

#include "ascend/model/api/arch3510.h"
#include "ascend/model/call.h"

namespace fourstroke::ascend::model {
namespace {

uint8_t* scalar_operand(Call& call, Use use, const Address& address, uint64_t bytes) {
  const Memory memory = memory_of(address) == Memory::gm ? Memory::gm : Memory::ub;
  uint8_t* first = call.operand(use, memory, address, {bytes}, memory == Memory::gm ? 1 : bytes);
  call.require(memory == Memory::gm || call.core().index != kCube, HazardKind::unsupported,
               "touches UB, which the cube core lacks");
  return first;
}

}  // namespace

Memory memory_of(AscendC::TPosition position) {
  using enum Memory;
  return std::array{gm, l1, l0a, l1, l0b, l1, l1, l0c, gm, ub, ub, ub}.at(static_cast<size_t>(position));
}

Address local_address(AscendC::TPosition position, uint64_t offset, uint64_t bytes, Site site) {
  Core& core = Core::current();
  const Memory memory = memory_of(position);
  if (memory == Memory::gm) return {};
  if (bytes == 0) {
    core.report(HazardKind::bad_parameter, core.place("LocalTensor", site), name_of(memory),
                "LocalTensor has no elements, which stops the vendor's CPU debugging");
  }
  Storage& storage =
      position == AscendC::TPosition::C2 ? core.group.bias_table() : core.group.local(memory, core.index);
  return {&storage, offset, offset + bytes};
}

Address global_address(const void* pointer, uint64_t bytes) {
  Storage* storage = Core::current().group.launch.device.storage_at(pointer);
  if (storage == nullptr) return {};
  const auto offset = static_cast<uint64_t>(static_cast<const uint8_t*>(pointer) - storage->bytes.data());
  return {storage, offset, bytes != kToItsEnd && !storage->lenient ? offset + bytes : storage->size};
}

void* pointer_to(const Address& address) {
  return address.storage != nullptr ? address.storage->bytes.data() + address.offset : nullptr;
}

void dump_tensor(const Address& address, Type type, uint32_t label, uint32_t count, Site site) {
  if (count == 0) return;
  Call call("DumpTensor", Pipe::scalar, site);
  call.require_modelled(type != Type::other, "this element type");
  const uint8_t* first = call.operand(Use::read, memory_of(address), address, {count * bytes_of(type)}, 1);
  if (first == nullptr) return;
  for (int pipe = 0; pipe < kPipes; ++pipe) call.core().await_pipe(static_cast<Pipe>(pipe));
  std::vector<double> values(count);
  widen(type, first, values.data(), count);
  std::printf("DumpTensor %u (%s):", label, core_name(call.core().group.number, call.core().index).c_str());
  for (const double value : values) std::printf(" %.10g", value);
  std::printf("\n");
}

void load_scalar(const char* name, const Address& address, void* value, uint64_t bytes, bool by_tensor, Site site) {
  Call call(name, Pipe::scalar, site);
  const uint8_t* source = scalar_operand(call, Use::read, address, bytes);
  if (!call.valid()) return;
  call.takes(by_tensor ? kScalarLoadCycles : kLatencyCycles);
  call.instruction().auto_synced = by_tensor && call.compiler_syncs();
  const auto copy = [=] {
    if (source != nullptr) std::memcpy(value, source, bytes);
  };
  // No kernel writes an input, so the program can go on without waiting for its turn to be played.
  if (address.storage->input) return copy(), call.issue();
  call.instruction().compute = copy;
  call.issue();
  call.core().catch_up();
}

void store_scalar(const char* name, const Address& address, const void* value, uint64_t bytes, bool by_tensor,
                  Site site) {
  Call call(name, Pipe::scalar, site);
  uint8_t* target = scalar_operand(call, Use::by_product, address, bytes);
  call.require(by_tensor || call.on_950() || address.offset % 128 < 32, HazardKind::misaligned,
               "is dropped on this chip unless it goes to the first 32 of each 128 bytes");
  call.takes(1);
  call.instruction().auto_synced = by_tensor && call.compiler_syncs() && memory_of(address) != Memory::gm;
  call.instruction().compute = [target, copy = std::string(static_cast<const char*>(value), bytes)] {
    if (target != nullptr) std::copy(copy.begin(), copy.end(), target);
  };
  call.issue();
}

double add_atomically(const Address& address, Type type, double value, Site site) {
  Call call("AtomicAdd", Pipe::scalar, site);
  uint8_t* number = scalar_operand(call, Use::atomic, address, bytes_of(type));
  call.require_950("a scalar atomic");
  call.takes(kLatencyCycles);
  call.instruction().takes_turn = true;
  double old = 0;
  call.issue([&] {
    widen(type, number, &old, 1);
    const double sum = old + value;
    narrow(type, &sum, number, 1);
  });
  call.core().catch_up();
  const std::optional<Sample>& sample = call.launch().sample;
  return sample ? static_cast<double>(sample->tickets.at(call.core().tickets++)) : old;
}

}  // namespace fourstroke::ascend::model
