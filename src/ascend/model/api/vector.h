// Ascend C's vector arithmetic in UB.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace fourstroke::ascend::model {

void reduce_to_maxima(const Address& target, uint64_t step, const Address& source, const Extent& rows,
                      int32_t block_stride, Site site);
void cast(const Address& target, Type to, const Address& source, Type from, bool rounds, uint32_t count, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

using Floats = const LocalTensor<float>&;
using Integers = const LocalTensor<int32_t>&;

/// In blocks: between the blocks of one repeat, then between repeats.
struct BinaryRepeatParams {
  BinaryRepeatParams(uint8_t dst_block, uint8_t src0_block, uint8_t src1_block, uint8_t dst_repeat, uint8_t src0_repeat,
                     uint8_t src1_repeat)
      : dstBlkStride(dst_block),
        src0BlkStride(src0_block),
        src1BlkStride(src1_block),
        dstRepStride(dst_repeat),
        src0RepStride(src0_repeat),
        src1RepStride(src1_repeat) {}

  uint8_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;
};

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT };
enum class ReduceType : uint8_t { MAX };
enum class ReduceOrder : uint8_t { ORDER_ONLY_VALUE };

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}

  uint16_t dstBlkStride, dstRepStride;
};

void Add(Floats dst, Floats src0, Floats src1, int32_t count, Site site = Site());
void Sub(Floats dst, Floats src0, Floats src1, int32_t count, Site site = Site());
void Max(Floats dst, Floats src0, Floats src1, int32_t count, Site site = Site());
void Muls(Floats dst, Floats src, float scalar, int32_t count, Site site = Site());
void Div(Floats dst, Floats src0, Floats src1, int32_t count, Site site = Site());
void Adds(Floats dst, Floats src, float scalar, int32_t count, Site site = Site());
void Maxs(Floats dst, Floats src, float scalar, int32_t count, Site site = Site());
void Mins(Floats dst, Floats src, float scalar, int32_t count, Site site = Site());
void Abs(Floats dst, Floats src, int32_t count, Site site = Site());
void Exp(Floats dst, Floats src, int32_t count, Site site = Site());
void Ln(Floats dst, Floats src, int32_t count, Site site = Site());

void Adds(Integers dst, Integers src, int32_t scalar, int32_t count, Site site = Site());
void Muls(Integers dst, Integers src, int32_t scalar, int32_t count, Site site = Site());
void Maxs(Integers dst, Integers src, int32_t scalar, int32_t count, Site site = Site());
void ShiftRight(Integers dst, Integers src, int32_t scalar, int32_t count, Site site = Site());

/// A block for each of eight numbers a repeat.
void Brcb(Floats dst, Floats src, uint8_t repeats, const BrcbRepeatParams& params, Site site = Site());

/// `mask` is the number of leading lanes in each repeat.
void Mul(Floats dst, Floats src0, Floats src1, uint64_t mask, uint8_t repeats, const BinaryRepeatParams& params,
         Site site = Site());

void Max(Floats dst, Floats src0, Floats src1, uint64_t mask, uint8_t repeats, const BinaryRepeatParams& params,
         Site site = Site());

void Duplicate(Floats dst, float value, int32_t count, Site site = Site());
void Duplicate(const LocalTensor<uint16_t>& dst, uint16_t value, int32_t count, Site site = Site());
/// `mask` has a bit for each lane.
void Duplicate(Floats dst, float value, const uint64_t* mask, uint8_t repeats, uint16_t block_stride,
               uint8_t repeat_stride, Site site = Site());

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count, Site site = Site()) {
  model::cast(address_of(dst), model::type_of(T{}), address_of(src), model::type_of(U{}), mode != RoundMode::CAST_NONE,
              count, site);
}

/// The target's stride counts numbers, and the source's count blocks.
template <ReduceType kType>
void ReduceRepeat(Floats dst, Floats src, int32_t mask, int32_t repeats, int32_t dst_repeat_stride,
                  int32_t block_stride, int32_t repeat_stride, ReduceOrder /*order*/, Site site = Site()) {
  const model::Extent rows{4 * static_cast<uint64_t>(mask), static_cast<uint64_t>(repeats),
                           32 * static_cast<uint64_t>(repeat_stride)};
  model::reduce_to_maxima(address_of(dst), dst_repeat_stride, address_of(src), rows, block_stride, site);
}

struct SoftMaxShapeInfo {
  uint32_t srcM, srcK, oriSrcM, oriSrcK;
};

/// Opaque to kernels. The model's holds what it was made for.
struct SoftMaxTiling {
  SoftMaxShapeInfo shape;
  uint32_t source_bytes, state_bytes, scratch_bytes;
  bool update, basic_block;
};

constexpr SoftMaxTiling SoftMaxFlashV2TilingFunc(const SoftMaxShapeInfo& shape, uint32_t source_bytes,
                                                 uint32_t state_bytes, uint32_t scratch_bytes, bool update = false,
                                                 bool basic_block = false) {
  return {shape, source_bytes, state_bytes, scratch_bytes, update, basic_block};
}

}  // namespace AscendC

namespace fourstroke::ascend::model {

struct SoftmaxOperands {
  Address weights, sum, max, scores, rescale, old_sum, old_max, scratch;
};

void softmax(const SoftmaxOperands& operands, const AscendC::SoftMaxTiling& tiling,
             const AscendC::SoftMaxShapeInfo& shape, bool update, bool basic_block, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

template <class T, bool kUpdate = false, bool kReuseSource = false, bool kBasicBlock = false>
void SoftmaxFlashV2(const LocalTensor<T>& dst, Floats sum, Floats max, Floats src, Floats exp_max, Floats in_sum,
                    Floats in_max, const LocalTensor<uint8_t>& scratch, const SoftMaxTiling& tiling,
                    const SoftMaxShapeInfo& shape, Site site = Site()) {
  static_assert(std::is_same_v<T, float> && !kReuseSource);
  model::softmax({address_of(dst), address_of(sum), address_of(max), address_of(src), address_of(exp_max),
                  address_of(in_sum), address_of(in_max), address_of(scratch)},
                 tiling, shape, kUpdate, kBasicBlock, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
