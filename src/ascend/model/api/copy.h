// Ascend C's copies among GM, UB and L1.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

/// Lengths and gaps count blocks of 32 bytes.
struct DataCopyParams {
  uint16_t blockCount = 1, blockLen = 0, srcGap = 0, dstGap = 0;
};

/// blockLen, and the gap in GM, count bytes. The gap in UB counts blocks.
struct DataCopyExtParams {
  uint16_t blockCount = 1;
  uint32_t blockLen = 0, srcStride = 0, dstStride = 0;
};

/// Only its default is modelled: a row is filled up to a whole block with its first element.
template <class T>
struct DataCopyPadExtParams {};

/// The source is measured in elements, the target in blocks.
struct Nd2NzParams {
  uint16_t ndNum = 0, nValue = 0, dValue = 0, srcDValue = 0, dstNzC0Stride = 0, dstNzNStride = 0;
};

template <class T>
struct InitConstValueParams {
  InitConstValueParams(uint16_t repeats, uint16_t blocks, uint16_t gap, T value)
      : repeatTimes(repeats), blockNum(blocks), dstGap(gap), initValue(value) {}

  uint16_t repeatTimes, blockNum, dstGap;
  T initValue;
};

}  // namespace AscendC

namespace fourstroke::ascend::model {

void copy_blocks(Memory to, const Address& target, Memory from, const Address& source,
                 const AscendC::DataCopyParams& params, Site site);
void copy_bytes_out(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params,
                    uint32_t element_bytes, Site site);
void copy_bytes_in(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params, Site site);
void copy_to_nz(const Address& target, const Address& source, const AscendC::Nd2NzParams& params,
                uint32_t element_bytes, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

using fourstroke::ascend::Memory;

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params, Site site = Site()) {
  model::copy_blocks(Memory::ub, address_of(dst), Memory::gm, address_of(src), params, site);
}

template <class T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params, Site site = Site()) {
  model::copy_blocks(Memory::gm, address_of(dst), Memory::ub, address_of(src), params, site);
}

template <class T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params, Site site = Site()) {
  model::copy_blocks(Memory::l1, address_of(dst), Memory::ub, address_of(src), params, site);
}

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params, Site site = Site()) {
  model::copy_to_nz(address_of(dst), address_of(src), params, sizeof(T), site);
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 Site site = Site()) {
  model::copy_bytes_out(address_of(dst), address_of(src), params, sizeof(T), site);
}

inline void DataCopyPad(const LocalTensor<int8_t>& dst, const GlobalTensor<int8_t>& src,
                        const DataCopyExtParams& params, const DataCopyPadExtParams<int8_t>& /*padding*/,
                        Site site = Site()) {
  model::copy_bytes_in(address_of(dst), address_of(src), params, site);
}

void Fill(const LocalTensor<uint16_t>& dst, const InitConstValueParams<uint16_t>& params, Site site = Site());

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
