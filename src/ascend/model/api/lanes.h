// Which elements a vector call works on, and where they lie. The parameter structs of those calls are here too.
#pragma once

#include "ascend/model/api/tensor.h"

namespace fourstroke::ascend::model {

/// A call's `mask`: so many leading lanes of each repeat, or a bit for each lane.
struct LaneMask {
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  LaneMask(Integer lanes) : low(static_cast<uint64_t>(lanes)) {}
  LaneMask(const uint64_t* bits) : low(bits[0]), high(bits[1]), by_bits(true) {}

  uint64_t low, high = 0;
  bool by_bits = false;
};

struct Lanes {
  enum class Form : uint8_t { count, masked, preset };

  Form form;
  LaneMask mask;
  int64_t repeats = 0;
};

inline Lanes by_count(int64_t count) { return {Lanes::Form::count, count}; }

/// A call that does not set the mask takes the one from SetVectorMask.
template <bool kSetsMask>
Lanes by_mask(LaneMask mask, int64_t repeats) {
  return {kSetsMask ? Lanes::Form::masked : Lanes::Form::preset, mask, repeats};
}

/// Strides count blocks: between those of one repeat, and between repeats. A call with a count has none.
struct Strided {
  Address address;
  Type type = Type::other;
  uint32_t block = 1, repeat = 8;
};

template <class T>
Strided strided(const AscendC::LocalTensor<T>& tensor, uint32_t block = 1, uint32_t repeat = 8) {
  return {address_of(tensor), kTypeOf<T>, block, repeat};
}

void set_vector_mask(LaneMask mask);
void set_mask_counts(bool counts);

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

inline constexpr uint64_t MASK_PLACEHOLDER = 0;
inline constexpr uint8_t DEFAULT_BLK_STRIDE = 1, DEFAULT_REPEAT_STRIDE = 8, DEFAULT_BLK_NUM = 8;

struct UnaryRepeatParams {
  UnaryRepeatParams() = default;
  UnaryRepeatParams(uint16_t dst_block, uint16_t src_block, uint8_t dst_repeat, uint8_t src_repeat)
      : dstBlkStride(dst_block), srcBlkStride(src_block), dstRepStride(dst_repeat), srcRepStride(src_repeat) {}

  uint16_t dstBlkStride = 1, srcBlkStride = 1;
  uint8_t dstRepStride = 8, srcRepStride = 8;
};

struct BinaryRepeatParams {
  BinaryRepeatParams() = default;
  BinaryRepeatParams(uint8_t dst_block, uint8_t src0_block, uint8_t src1_block, uint8_t dst_repeat, uint8_t src0_repeat,
                     uint8_t src1_repeat)
      : dstBlkStride(dst_block),
        src0BlkStride(src0_block),
        src1BlkStride(src1_block),
        dstRepStride(dst_repeat),
        src0RepStride(src0_repeat),
        src1RepStride(src1_repeat) {}

  uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() = default;
  BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}

  uint16_t dstBlkStride = 1, dstRepStride = 8;
};

struct CopyRepeatParams {
  CopyRepeatParams() = default;
  CopyRepeatParams(uint16_t dst_block, uint16_t src_block, uint16_t dst_repeat, uint16_t src_repeat)
      : dstStride(dst_block), srcStride(src_block), dstRepeatSize(dst_repeat), srcRepeatSize(src_repeat) {}

  uint16_t dstStride = 1, srcStride = 1, dstRepeatSize = 8, srcRepeatSize = 8;
};

enum class MaskMode : uint8_t { NORMAL, COUNTER };

template <class T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(int32_t length) {
  model::set_vector_mask(length);
}

template <class T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(uint64_t high, uint64_t low) {
  const uint64_t bits[] = {low, high};
  model::set_vector_mask(bits);
}

inline void ResetMask() { SetVectorMask<half>(~uint64_t{0}, ~uint64_t{0}); }
inline void SetMaskCount() { model::set_mask_counts(true); }
inline void SetMaskNorm() { model::set_mask_counts(false); }

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)

namespace fourstroke::ascend::model {

// An operand with the strides that a call's parameters give it.

template <class T, class Params>
Strided as_target(const AscendC::LocalTensor<T>& tensor, const Params& params) {
  return strided(tensor, params.dstBlkStride, params.dstRepStride);
}

template <class T>
Strided as_first(const AscendC::LocalTensor<T>& tensor, const AscendC::UnaryRepeatParams& params) {
  return strided(tensor, params.srcBlkStride, params.srcRepStride);
}

template <class T>
Strided as_first(const AscendC::LocalTensor<T>& tensor, const AscendC::BinaryRepeatParams& params) {
  return strided(tensor, params.src0BlkStride, params.src0RepStride);
}

template <class T>
Strided as_second(const AscendC::LocalTensor<T>& tensor, const AscendC::BinaryRepeatParams& params) {
  return strided(tensor, params.src1BlkStride, params.src1RepStride);
}

}  // namespace fourstroke::ascend::model
