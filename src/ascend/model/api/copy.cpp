#include "ascend/model/api/copy.h"

#include <cstring>

#include "ascend/model/recorder.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint64_t kBlock = kBlockBytes;

Extent blocks(uint64_t length, uint64_t count, uint64_t gap) {
  return {length * kBlock, count, (length + gap) * kBlock};
}

void copy_rows(Call& call, Memory to, const Address& target, const Extent& written, Memory from, const Address& source,
               const Extent& read) {
  const uint8_t* in = call.operand(Use::read, from, source, read);
  uint8_t* out = call.operand(Use::write, to, target, written);
  call.require(call.core() != kCube, HazardKind::unsupported, "touches UB, which the cube core lacks");
  call.require_between("blockCount", read.count, 1, 4095);
  call.issue([=] {
    for (uint64_t row = 0; row < read.count; ++row) {
      std::memset(out + row * written.stride + read.bytes, in[row * read.stride], written.bytes - read.bytes);
      std::memcpy(out + row * written.stride, in + row * read.stride, read.bytes);
    }
  });
}

}  // namespace

void copy_blocks(Memory to, const Address& target, Memory from, const Address& source,
                 const AscendC::DataCopyParams& params, Site site) {
  Call call("DataCopy", from == Memory::gm ? Pipe::mte2 : Pipe::mte3, site);
  call.about(target);
  if (to == Memory::l1) call.require_direct_paths("the path from UB to L1");
  copy_rows(call, to, target, blocks(params.blockLen, params.blockCount, params.dstGap), from, source,
            blocks(params.blockLen, params.blockCount, params.srcGap));
}

void copy_bytes_out(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params,
                    uint32_t element_bytes, Site site) {
  Call call("DataCopyPad", Pipe::mte3, site);
  call.about(target);
  const uint64_t length = params.blockLen;
  call.require(length % element_bytes == 0, HazardKind::misaligned, "has a blockLen that cuts an element");
  const uint64_t source_blocks = (length + kBlock - 1) / kBlock + params.srcStride;
  copy_rows(call, Memory::gm, target, {length, params.blockCount, length + params.dstStride}, Memory::ub, source,
            {length, params.blockCount, source_blocks * kBlock});
}

void copy_bytes_in(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params, Site site) {
  Call call("DataCopyPad", Pipe::mte2, site);
  const uint64_t length = params.blockLen;
  copy_rows(call, Memory::ub, target, blocks((length + kBlock - 1) / kBlock, params.blockCount, params.dstStride),
            Memory::gm, source, {length, params.blockCount, length + params.srcStride});
}

void copy_to_nz(const Address& target, const Address& source, const AscendC::Nd2NzParams& params,
                uint32_t element_bytes, Site site) {
  Call call("DataCopy", Pipe::mte2, site);
  const Extent rows{uint64_t{params.dValue} * element_bytes, params.nValue, uint64_t{params.srcDValue} * element_bytes};
  const Extent strips{rows.count * kBlock, (rows.bytes + kBlock - 1) / kBlock, params.dstNzC0Stride * kBlock};
  const uint8_t* in = call.operand(Use::read, Memory::gm, source, rows);
  uint8_t* out = call.operand(Use::write, Memory::l1, target, strips);
  call.require(call.core() == kCube, HazardKind::unsupported, "loads L1, which only the cube core can");
  call.require(params.ndNum == 1 && params.dstNzNStride == 1, HazardKind::unsupported,
               "is modelled for ndNum = dstNzNStride = 1 only");
  call.require_between("nValue", params.nValue, 1, 16384);
  call.require_between("srcDValue", params.srcDValue, 1, 65535);
  call.require_between("dstNzC0Stride", params.dstNzC0Stride, 1, 16384);
  call.issue([=] {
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

}  // namespace fourstroke::ascend::model

void AscendC::Fill(const LocalTensor<uint16_t>& dst, const InitConstValueParams<uint16_t>& params, Site site) {
  model::Call call("Fill", model::Pipe::mte2, site);
  const model::Extent extent = model::blocks(params.blockNum, params.repeatTimes, params.dstGap);
  auto* out = call.operand<uint16_t>(model::Use::write, Memory::l1, address_of(dst), extent);
  call.require(call.core() == model::kCube, model::HazardKind::unsupported, "fills L1, which only the cube core can");
  call.issue([=, value = params.initValue] {
    for (uint64_t run = 0; run < extent.count; ++run)
      std::fill_n(out + run * extent.stride / 2, extent.bytes / 2, value);
  });
}
