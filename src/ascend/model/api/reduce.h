// Ascend C's reductions in UB, and the one high-level call that the method names: SoftmaxFlashV2.
#pragma once

#include "ascend/model/api/lanes.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

enum class ReduceType : uint8_t { SUM, MAX, MIN };
enum class ReduceOrder : uint8_t { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

struct SoftMaxShapeInfo {
  uint32_t srcM = 0, srcK = 0, oriSrcM = 0, oriSrcK = 0;
};

/// Opaque to kernels. The model's holds what it was made for.
struct SoftMaxTiling {
  SoftMaxShapeInfo shape;
  uint32_t source_bytes = 0, state_bytes = 0, scratch_bytes = 0;
  bool update = false, basic_block = false;
};

constexpr SoftMaxTiling SoftMaxFlashV2TilingFunc(const SoftMaxShapeInfo& shape, uint32_t source_bytes,
                                                 uint32_t state_bytes, uint32_t scratch_bytes, bool update = false,
                                                 bool basic_block = false) {
  return {shape, source_bytes, state_bytes, scratch_bytes, update, basic_block};
}

}  // namespace AscendC

namespace fourstroke::ascend::model {

/// What one result of a reduction covers.
enum class Reach : uint8_t { pair, block, repeat, all };

struct Reduction {
  const char* name;
  AscendC::ReduceType type;
  Reach reach;
  AscendC::ReduceOrder order = AscendC::ReduceOrder::ORDER_ONLY_VALUE;
  uint32_t alignment = 0;  ///< Of the target, if that is more than one repeat's results.
};

/// The target's stride counts one repeat's results.
void reduce(const Reduction& reduction, const Lanes& lanes, const Address& target, uint32_t target_stride,
            const Strided& source, Site site);
void reduce_all(const Reduction& reduction, const Lanes& lanes, const Address& target, const Strided& source,
                const Address& work, Site site);

struct SoftmaxOperands {
  Address weights, sum, max, scores, rescale, old_sum, old_max, scratch;
};

void softmax(const SoftmaxOperands& operands, const AscendC::SoftMaxTiling& tiling,
             const AscendC::SoftMaxShapeInfo& shape, bool update, bool basic_block, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

// The calls over a whole repeat take the mask before the repeats, and the older ones over blocks and pairs after them.
#define FOURSTROKE_REDUCE_REPEAT(Name, type, usual_order)                                                           \
  template <class T, bool kSetsMask = true>                                                                         \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, int32_t repeats,            \
            int32_t dst_stride, int32_t block_stride, int32_t repeat_stride,                                        \
            ReduceOrder order = ReduceOrder::usual_order, Site site = Site()) {                                     \
    model::reduce({#Name, ReduceType::type, model::Reach::repeat, order}, model::by_mask<kSetsMask>(mask, repeats), \
                  address_of(dst), dst_stride, model::strided(src, block_stride, repeat_stride), site);             \
  }

#define FOURSTROKE_REDUCE_PART(Name, type, reach)                                                           \
  template <class T, bool kSetsMask = true>                                                                 \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats, model::LaneMask mask,    \
            int32_t dst_stride, int32_t block_stride, int32_t repeat_stride, Site site = Site()) {          \
    model::reduce({#Name, ReduceType::type, model::Reach::reach}, model::by_mask<kSetsMask>(mask, repeats), \
                  address_of(dst), dst_stride, model::strided(src, block_stride, repeat_stride), site);     \
  }

#define FOURSTROKE_REDUCE_ALL(Name, type)                                                                           \
  template <class T, bool kSetsMask = true>                                                                         \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work, int32_t count,        \
            bool with_index = false, Site site = Site()) {                                                          \
    const auto order = with_index ? ReduceOrder::ORDER_VALUE_INDEX : ReduceOrder::ORDER_ONLY_VALUE;                 \
    model::reduce_all({#Name, ReduceType::type, model::Reach::all, order}, model::by_count(count), address_of(dst), \
                      model::strided(src), address_of(work), site);                                                 \
  }                                                                                                                 \
  template <class T>                                                                                                \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work, model::LaneMask mask, \
            int32_t repeats, int32_t repeat_stride, bool with_index = false, Site site = Site()) {                  \
    const auto order = with_index ? ReduceOrder::ORDER_VALUE_INDEX : ReduceOrder::ORDER_ONLY_VALUE;                 \
    model::reduce_all({#Name, ReduceType::type, model::Reach::all, order}, model::by_mask<true>(mask, repeats),     \
                      address_of(dst), model::strided(src, 1, repeat_stride), address_of(work), site);              \
  }

// clang-format off
FOURSTROKE_REDUCE_REPEAT(WholeReduceSum, SUM, ORDER_ONLY_VALUE)
FOURSTROKE_REDUCE_REPEAT(WholeReduceMax, MAX, ORDER_VALUE_INDEX)
FOURSTROKE_REDUCE_REPEAT(WholeReduceMin, MIN, ORDER_VALUE_INDEX)
FOURSTROKE_REDUCE_PART(BlockReduceSum, SUM, block)
FOURSTROKE_REDUCE_PART(BlockReduceMax, MAX, block)
FOURSTROKE_REDUCE_PART(BlockReduceMin, MIN, block)
FOURSTROKE_REDUCE_PART(PairReduceSum, SUM, pair)
FOURSTROKE_REDUCE_ALL(ReduceSum, SUM)
FOURSTROKE_REDUCE_ALL(ReduceMax, MAX)
FOURSTROKE_REDUCE_ALL(ReduceMin, MIN)

#undef FOURSTROKE_REDUCE_REPEAT
#undef FOURSTROKE_REDUCE_PART
#undef FOURSTROKE_REDUCE_ALL
// clang-format on

/// The names since CANN 9.1. The vendor's debug modes want this one's target at a multiple of 8 bytes.
template <ReduceType kType, class T, class U = T, bool kSetsMask = true>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, int32_t repeats,
                  int32_t dst_stride, int32_t block_stride, int32_t repeat_stride,
                  ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, Site site = Site()) {
  model::reduce({"ReduceRepeat", kType, model::Reach::repeat, order, 8}, model::by_mask<kSetsMask>(mask, repeats),
                address_of(dst), dst_stride, model::strided(src, block_stride, repeat_stride), site);
}

template <ReduceType kType, class T, class U = T, bool kSetsMask = true>
void ReduceDataBlock(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, int32_t repeats,
                     int32_t dst_stride, int32_t block_stride, int32_t repeat_stride, Site site = Site()) {
  model::reduce({"ReduceDataBlock", kType, model::Reach::block}, model::by_mask<kSetsMask>(mask, repeats),
                address_of(dst), dst_stride, model::strided(src, block_stride, repeat_stride), site);
}

template <ReduceType kType, class T, class U = T, bool kSetsMask = true>
void ReducePairElem(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, int32_t repeats,
                    int32_t dst_stride, int32_t block_stride, int32_t repeat_stride, Site site = Site()) {
  PairReduceSum<T, kSetsMask>(dst, src, repeats, mask, dst_stride, block_stride, repeat_stride, site);
}

template <class T, bool kSetsMask = true>
void RepeatReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats, int32_t mask,
                     int32_t /*dst_block_stride*/, int32_t block_stride, int32_t dst_stride, int32_t repeat_stride,
                     Site site = Site()) {
  WholeReduceSum<T, kSetsMask>(dst, src, mask, repeats, dst_stride, block_stride, repeat_stride,
                               ReduceOrder::ORDER_ONLY_VALUE, site);
}

template <class T, bool kUpdate = false, bool kReuseSource = false, bool kBasicBlock = false>
void SoftmaxFlashV2(const LocalTensor<T>& dst, const LocalTensor<T>& sum, const LocalTensor<T>& max,
                    const LocalTensor<T>& src, const LocalTensor<T>& exp_max, const LocalTensor<T>& in_sum,
                    const LocalTensor<T>& in_max, const LocalTensor<uint8_t>& scratch, const SoftMaxTiling& tiling,
                    const SoftMaxShapeInfo& shape, Site site = Site()) {
  static_assert(std::is_same_v<T, float>, "the model lacks SoftmaxFlashV2 of any type but float");
  model::softmax({address_of(dst), address_of(sum), address_of(max), address_of(src), address_of(exp_max),
                  address_of(in_sum), address_of(in_max), address_of(scratch)},
                 tiling, shape, kUpdate, kBasicBlock, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
