// Ascend C's copies among GM, UB and L1.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

inline constexpr uint16_t ONE_BLK_SIZE = 32, DEFAULT_C0_SIZE = 32, BLOCK_CUBE = 16, ONE_REPEAT_BYTE_SIZE = 256;

/// Lengths and gaps count blocks of 32 bytes. For DataCopyPad they count as those of DataCopyExtParams do.
struct DataCopyParams {
  DataCopyParams() = default;
  DataCopyParams(uint16_t count, uint16_t length, uint16_t source_gap, uint16_t target_gap)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(target_gap) {}

  uint16_t blockCount = 1, blockLen = 0;
  union {
    uint16_t srcStride = 0;
    uint16_t srcGap;
  };
  union {
    uint16_t dstStride = 0;
    uint16_t dstGap;
  };
};

/// blockLen, and the gap in GM, count bytes. The gap in UB counts blocks.
struct DataCopyExtParams {
  DataCopyExtParams() = default;
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t source_gap, uint32_t target_gap, uint32_t reserved)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(target_gap), rsv(reserved) {}

  uint16_t blockCount = 1;
  uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

/// Without padding on either side, a row is filled up to a whole block with its first element.
template <class T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool pads, uint8_t left, uint8_t right, T value)
      : isPad(pads), leftPadding(left), rightPadding(right), paddingValue(value) {}

  bool isPad = false;
  uint8_t leftPadding = 0, rightPadding = 0;
  T paddingValue{};
};

using DataCopyPadParams = DataCopyPadExtParams<uint64_t>;

/// The source is measured in elements, and the target in blocks but for dstNzMatrixStride.
struct Nd2NzParams {
  Nd2NzParams() = default;
  Nd2NzParams(uint16_t matrices, uint16_t rows, uint16_t columns, uint16_t source_matrix_stride, uint16_t source_stride,
              uint16_t strip_stride, uint16_t row_stride, uint16_t target_matrix_stride)
      : ndNum(matrices),
        nValue(rows),
        dValue(columns),
        srcNdMatrixStride(source_matrix_stride),
        srcDValue(source_stride),
        dstNzC0Stride(strip_stride),
        dstNzNStride(row_stride),
        dstNzMatrixStride(target_matrix_stride) {}

  uint16_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  uint16_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

template <class T>
struct InitConstValueParams {
  InitConstValueParams() = default;
  InitConstValueParams(uint16_t repeats, uint16_t blocks, uint16_t gap, T value)
      : repeatTimes(repeats), blockNum(blocks), dstGap(gap), initValue(value) {}

  uint16_t repeatTimes = 0, blockNum = 0, dstGap = 0;
  T initValue{};
};

}  // namespace AscendC

namespace fourstroke::ascend::model {

struct Padding {
  bool has_value = false;
  uint32_t left = 0, right = 0;  ///< In elements.
  uint64_t value = 0;            ///< Its bytes.
};

template <class T>
uint64_t bits_of(const T& value) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}

void copy_blocks(const Address& target, const Address& source, const AscendC::DataCopyParams& params, Site site);
void copy_count(const Address& target, const Address& source, uint64_t bytes, Site site);
void copy_bytes(const Address& target, const Address& source, const AscendC::DataCopyExtParams& params,
                const Padding& padding, uint32_t element_bytes, Site site);
void copy_to_nz(const Address& target, const Address& source, const AscendC::Nd2NzParams& params,
                uint32_t element_bytes, Site site);
void fill_cube_memory(const Address& target, const AscendC::InitConstValueParams<uint64_t>& params,
                      uint32_t element_bytes, Site site);
/// From L1 to the bias table, where halves become floats.
void copy_bias(const Address& target, const Address& source, const AscendC::DataCopyParams& params, Type from,
               Site site);
bool is_in_bias_table(const Address& address);
/// Type::other turns it off. `extreme` is 0 for the sum, 1 for the greater and -1 for the lesser.
void set_atomic(Type type, int extreme);
void set_pad_value(uint64_t bits);

}  // namespace fourstroke::ascend::model

namespace AscendC {

template <class T>
void DataCopy(const model::Elements<T>& dst, const model::Elements<T>& src, uint32_t count, Site site = Site()) {
  model::copy_count(address_of(dst), address_of(src), uint64_t{count} * sizeof(T), site);
}

template <class T>
void DataCopy(const model::Elements<T>& dst, const model::Elements<T>& src, const DataCopyParams& params,
              Site site = Site()) {
  if (!is_in_bias_table(address_of(dst))) return model::copy_blocks(address_of(dst), address_of(src), params, site);
  model::copy_bias(address_of(dst), address_of(src), params, model::kTypeOf<T>, site);
}

inline void DataCopy(const LocalTensor<float>& dst, const LocalTensor<half>& src, const DataCopyParams& params,
                     Site site = Site()) {
  model::copy_bias(address_of(dst), address_of(src), params, model::Type::float16, site);
}

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params, Site site = Site()) {
  model::copy_to_nz(address_of(dst), address_of(src), params, sizeof(T), site);
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 Site site = Site()) {
  model::copy_bytes(address_of(dst), address_of(src), params, {}, sizeof(T), site);
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                 Site site = Site()) {
  DataCopyPad(dst, src, {params.blockCount, params.blockLen, params.srcStride, params.dstStride, 0}, site);
}

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>& pad, Site site = Site()) {
  model::copy_bytes(address_of(dst), address_of(src), params,
                    {pad.isPad, pad.leftPadding, pad.rightPadding, model::bits_of(pad.paddingValue)}, sizeof(T), site);
}

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                 const DataCopyPadParams& pad, Site site = Site()) {
  model::copy_bytes(address_of(dst), address_of(src),
                    {params.blockCount, params.blockLen, params.srcStride, params.dstStride, 0},
                    {pad.isPad, pad.leftPadding, pad.rightPadding, pad.paddingValue}, sizeof(T), site);
}

template <class T>
void SetPadValue(T value) {
  model::set_pad_value(model::bits_of(value));
}

template <class T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<model::Scalar<T>>& params,
                    Site site = Site()) {
  model::fill_cube_memory(address_of(dst),
                          {params.repeatTimes, params.blockNum, params.dstGap, model::bits_of(params.initValue)},
                          sizeof(T), site);
}

template <class T>
void Fill(const LocalTensor<T>& dst, const InitConstValueParams<model::Scalar<T>>& params, Site site = Site()) {
  InitConstValue(dst, params, site);
}

template <class T>
void SetAtomicAdd() {
  model::set_atomic(model::kTypeOf<T>, 0);
}

template <class T>
void SetAtomicMax() {
  model::set_atomic(model::kTypeOf<T>, 1);
}

template <class T>
void SetAtomicMin() {
  model::set_atomic(model::kTypeOf<T>, -1);
}

inline void SetAtomicNone() { model::set_atomic(model::Type::other, 0); }
inline void DisableDmaAtomic() { SetAtomicNone(); }

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
