#include "ascend/model/api/copy.h"

#include <cstring>

#include "ascend/model/call.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint64_t kBlock = kBlockBytes;

Extent blocks(uint64_t length, uint64_t count, uint64_t gap) {
  return {length * kBlock, count, (length + gap) * kBlock};
}

void fill_with(uint8_t* target, uint64_t bytes, const void* element, uint64_t element_bytes) {
  for (uint64_t done = 0; done < bytes; done += element_bytes) std::memcpy(target + done, element, element_bytes);
}

void combine(uint8_t* target, const uint8_t* source, uint64_t bytes, Type type, int extreme) {
  std::vector<double> results(bytes / bytes_of(type)), terms(results.size());
  widen(type, target, results.data(), results.size());
  widen(type, source, terms.data(), results.size());
  std::transform(results.begin(), results.end(), terms.begin(), results.begin(), [=](double old, double term) {
    return extreme == 0 ? old + term : extreme > 0 ? std::max(old, term) : std::min(old, term);
  });
  narrow(type, results.data(), target, results.size());
}

/// A copy between two memories, on the pipe that joins them.
class Copy : public Call {
 public:
  Copy(const char* name, const Address& target, const Address& source, Site site)
      : Call(name, pipe_between(memory_of(source), memory_of(target)), site), target_(target), source_(source) {
    const Memory from = memory_of(source), to = memory_of(target);
    about(target);
    require_modelled(from <= Memory::gm || from == Memory::ub, "a source in L1 or L0, in this form");
    require(to == Memory::gm || to == Memory::l1 || to == Memory::ub, HazardKind::unsupported, "cannot write ",
            name_of(to));
    require(from != to || from == Memory::ub || !target.storage || !source.storage, HazardKind::unsupported,
            "cannot copy from GM to GM");
    if (from == Memory::ub && to == Memory::l1) require_950("the path from UB to L1");
    if (from == Memory::ub || to == Memory::ub)
      require(core().index != kCube, HazardKind::unsupported, "touches UB, which the cube core lacks");
    if (from == Memory::gm && to == Memory::l1)
      require(core().index == kCube, HazardKind::unsupported, "loads L1, which only the cube core can");
  }

  /// Each row goes `padding.left` elements into its place, and the padding fills the rest of that.
  void rows(const Extent& written, const Extent& read, const Padding& padding = {}, uint64_t size = 1) {
    if (read.count == 0 || read.bytes == 0) return;
    const std::optional<Type> adds = memory_of(target_) == Memory::gm ? core().modes.atomic_add : std::nullopt;
    const uint8_t* in = operand(Use::read, memory_of(source_), source_, read);
    uint8_t* out = operand(adds ? Use::atomic : Use::write, memory_of(target_), target_, written);
    require_between("blockCount", read.count, 1, 4095);
    if (instruction().pipe == Pipe::vector) takes(std::ceil(1.0 * read.bytes * read.count / 256), kVectorStartCycles);
    const uint64_t pad_value = padding.has_value ? padding.value : core().modes.pad_value.value_or(~uint64_t{0});
    issue([=, extreme = core().modes.atomic_extreme] {
      const bool pads = padding.left + padding.right != 0;
      for (uint64_t row = 0; row < read.count; ++row) {
        const uint8_t* from = in + row * read.stride;
        uint8_t* to = out + row * written.stride;
        if (adds) {
          combine(to, from, read.bytes, *adds, extreme);
          continue;
        }
        const void* filler = pads ? &pad_value : static_cast<const void*>(from);
        fill_with(to, padding.left * size, filler, size);
        const uint64_t end = padding.left * size + read.bytes;
        fill_with(to + end, written.bytes - end, filler, size);
        std::memmove(to + padding.left * size, from, read.bytes);
      }
    });
  }

 private:
  static Pipe pipe_between(Memory from, Memory to) {
    return from == Memory::gm ? Pipe::mte2 : to == Memory::ub ? Pipe::vector : Pipe::mte3;
  }

  Address target_, source_;
};

}  // namespace

void copy_blocks(const Address& target, const Address& source, const AscendC::DataCopyParams& params, Site site) {
  Copy("DataCopy", target, source, site)
      .rows(blocks(params.blockLen, params.blockCount, params.dstStride),
            blocks(params.blockLen, params.blockCount, params.srcStride));
}

void copy_count(const Address& target, const Address& source, uint64_t bytes, Site site) {
  Copy copy("DataCopy", target, source, site);
  copy.require(bytes % kBlock == 0, HazardKind::misaligned, "moves ", bytes,
               " bytes, which a chip rounds down to a multiple of 32; DataCopyPad moves any number");
  copy.rows({bytes}, {bytes});
}

void copy_bytes(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params,
                const Padding& padding, uint32_t element_bytes, Site site) {
  Copy copy("DataCopyPad", target, source, site);
  const uint64_t length = params.blockLen, count = params.blockCount;
  const uint64_t in_ub = (length + uint64_t{padding.left + padding.right} * element_bytes + kBlock - 1) / kBlock;
  copy.require(length % element_bytes == 0, HazardKind::misaligned, "has a blockLen that cuts an element");
  copy.require_between("the bytes of its padding", uint64_t{std::max(padding.left, padding.right)} * element_bytes, 0,
                       kBlock);
  if (memory_of(target) == Memory::gm) {
    copy.rows({length, count, length + params.dstStride}, {length, count, (in_ub + params.srcStride) * kBlock});
  } else {
    copy.rows(blocks(in_ub, count, params.dstStride), {length, count, length + params.srcStride}, padding,
              element_bytes);
  }
}

void copy_to_nz(const Address& target, const Address& source, const AscendC::Nd2NzParams& params,
                uint32_t element_bytes, Site site) {
  const Extent rows{uint64_t{params.dValue} * element_bytes, params.nValue, uint64_t{params.srcDValue} * element_bytes};
  const Extent strips{rows.count * kBlock, (rows.bytes + kBlock - 1) / kBlock, params.dstNzC0Stride * kBlock};
  for (uint64_t matrix = 0; matrix < params.ndNum && rows.bytes * rows.count != 0; ++matrix) {
    Copy copy("DataCopy", target, source, site);
    copy.require_modelled(params.dstNzNStride <= 1 && memory_of(target) != Memory::ub,
                          "dstNzNStride above 1, or into UB");
    const uint8_t* in =
        copy.operand(Use::read, Memory::gm, source.plus(matrix * params.srcNdMatrixStride * element_bytes), rows);
    uint8_t* out =
        copy.operand(Use::write, Memory::l1, target.plus(matrix * params.dstNzMatrixStride * element_bytes), strips);
    copy.require_between("nValue", params.nValue, 1, 16384);
    copy.require_between("srcDValue", params.srcDValue, 1, 65535);
    copy.require_between("dstNzC0Stride", params.dstNzC0Stride, 1, 16384);
    copy.require_between("dstNzNStride", params.dstNzNStride, 1, 16384);
    copy.issue([=] {
      for (uint64_t strip = 0; strip < strips.count; ++strip) {
        uint8_t* first = out + strip * strips.stride;
        const uint64_t bytes = std::min(kBlock, rows.bytes - strip * kBlock);
        std::memset(first, 0, strips.bytes);
        for (uint64_t row = 0; row < rows.count; ++row) {
          std::memcpy(first + row * kBlock, in + row * rows.stride + strip * kBlock, bytes);
        }
      }
    });
  }
}

void fill_cube_memory(const Address& target, const AscendC::InitConstValueParams<uint64_t>& params,
                      uint32_t element_bytes, Site site) {
  Call call("InitConstValue", Pipe::mte2, site);
  const Extent extent = blocks(params.blockNum, params.repeatTimes, params.dstGap);
  if (extent.bytes * extent.count == 0) return;
  call.require_modelled(memory_of(target) != Memory::l0a && memory_of(target) != Memory::l0b, "a target in L0");
  uint8_t* out = call.operand(Use::by_product, Memory::l1, target, extent);
  call.require(call.core().index == kCube, HazardKind::unsupported, "fills L1, which only the cube core can");
  call.issue([=] {
    for (uint64_t run = 0; run < extent.count; ++run)
      fill_with(out + run * extent.stride, extent.bytes, &params.initValue, element_bytes);
  });
}

bool is_in_bias_table(const Address& address) { return address.storage == &Core::current().group.bias_table(); }

void copy_bias(const Address& target, const Address& source, const AscendC::DataCopyParams& params, Type from,
               Site site) {
  Call call("DataCopy", Pipe::mte1, site);
  call.require_modelled(params.blockCount == 1, "a blockCount above 1 into the bias table");
  const uint64_t bytes = params.blockLen * kBlock * (call.on_950() ? 1 : 2), count = bytes / bytes_of(from);
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, {bytes});
  call.about(target);
  call.require(is_in_bias_table(target), HazardKind::unsupported, "converts only on the way to the bias table");
  uint8_t* out = call.operand(Use::write, Memory::l1, target, {4 * count}, 2 * kBlock);
  call.issue([=] {
    std::vector<double> values(count);
    widen(from, in, values.data(), count);
    narrow(from == Type::int32 ? from : Type::float32, values.data(), out, count);
  });
}

void set_atomic(Type type, int extreme) {
  Modes& modes = Core::current().modes;
  modes.atomic_add = type == Type::other ? std::nullopt : std::optional(type);
  modes.atomic_extreme = extreme;
}

void set_pad_value(uint64_t bits) { Core::current().modes.pad_value = bits; }

}  // namespace fourstroke::ascend::model
