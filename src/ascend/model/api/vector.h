// Ascend C's element-wise calls in UB. Most have two forms: with a count, and with a mask, repeats and strides.
#pragma once

#include "ascend/model/api/lanes.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC };
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

}  // namespace AscendC

namespace fourstroke::ascend::model {

enum class Operation : uint8_t {
  add, subtract, multiply, divide, max, min, bit_and, bit_or, shift_left, shift_right, leaky_relu,
  exp, ln, abs, sqrt, rsqrt, reciprocal, relu, bit_not, copy,
  scale_and_add,  ///< first * target + second
  add_product,    ///< first * second + target
};

/// An operand that is a tensor, or one number for all lanes.
struct Source {
  Source(const Strided& given) : tensor(given), is_tensor(true) {}
  Source(double value = 0) : scalar(value) {}

  Strided tensor{};
  bool is_tensor = false;
  double scalar = 0;
};

void elementwise(const char* name, Operation operation, const Lanes& lanes, const Strided& target, const Source& first,
                 const Source& second, Site site);
void cast(const Lanes& lanes, const Strided& target, const Strided& source, AscendC::RoundMode mode, Site site);
void compare(const Lanes& lanes, const Address& bits, const Strided& first, const Source& second, AscendC::CMPMODE mode,
             Site site);
void select(const Lanes& lanes, const Strided& target, const Address& bits, const Strided& first, const Source& second,
            AscendC::SELMODE mode, Site site);
void count_up(const Lanes& lanes, const Strided& target, double start, Site site);
void broadcast_blocks(const Strided& target, const Address& source, uint32_t repeats, Site site);
void transpose(const Strided& target, const Address& source, Site site);
void gather(const Strided& target, const Address& source, const Address& offsets, uint32_t count, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

#define FOURSTROKE_BINARY(Name, operation)                                                                            \
  template <class T, class U = T>                                                                                     \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1, int32_t count,         \
            Site site = Site()) {                                                                                     \
    static_assert(std::is_same_v<T, U> || model::Operation::operation == model::Operation::add_product);              \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),               \
                       model::strided(src0), model::strided(src1), site);                                             \
  }                                                                                                                   \
  template <class T, bool kSetsMask = true>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, model::LaneMask mask,  \
            uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {                                  \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),                  \
                       model::strided(dst, params.dstBlkStride, params.dstRepStride),                                 \
                       model::strided(src0, params.src0BlkStride, params.src0RepStride),                              \
                       model::strided(src1, params.src1BlkStride, params.src1RepStride), site);                       \
  }

#define FOURSTROKE_WITH_SCALAR(Name, operation)                                                                       \
  template <class T, bool kSetsMask = true>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, int32_t count,             \
            Site site = Site()) {                                                                                     \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),               \
                       model::strided(src), static_cast<double>(scalar), site);                                       \
  }                                                                                                                   \
  template <class T, bool kSetsMask = true>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, model::LaneMask mask,      \
            uint8_t repeats, const UnaryRepeatParams& params, Site site = Site()) {                                   \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),                  \
                       model::strided(dst, params.dstBlkStride, params.dstRepStride),                                 \
                       model::strided(src, params.srcBlkStride, params.srcRepStride), static_cast<double>(scalar),    \
                       site);                                                                                         \
  }

#define FOURSTROKE_UNARY(Name, operation)                                                                             \
  template <class T>                                                                                                  \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, Site site = Site()) {                \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),               \
                       model::strided(src), {}, site);                                                                \
  }                                                                                                                   \
  template <class T, bool kSetsMask = true>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, uint8_t repeats,              \
            const UnaryRepeatParams& params, Site site = Site()) {                                                    \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),                  \
                       model::strided(dst, params.dstBlkStride, params.dstRepStride),                                 \
                       model::strided(src, params.srcBlkStride, params.srcRepStride), {}, site);                      \
  }

// clang-format off
FOURSTROKE_BINARY(Add, add)
FOURSTROKE_BINARY(Sub, subtract)
FOURSTROKE_BINARY(Mul, multiply)
FOURSTROKE_BINARY(Div, divide)
FOURSTROKE_BINARY(Max, max)
FOURSTROKE_BINARY(Min, min)
FOURSTROKE_BINARY(And, bit_and)
FOURSTROKE_BINARY(Or, bit_or)
FOURSTROKE_BINARY(FusedMulAdd, scale_and_add)
FOURSTROKE_BINARY(MulAddDst, add_product)
FOURSTROKE_WITH_SCALAR(Adds, add)
FOURSTROKE_WITH_SCALAR(Muls, multiply)
FOURSTROKE_WITH_SCALAR(Maxs, max)
FOURSTROKE_WITH_SCALAR(Mins, min)
FOURSTROKE_WITH_SCALAR(LeakyRelu, leaky_relu)
FOURSTROKE_WITH_SCALAR(ShiftLeft, shift_left)
FOURSTROKE_WITH_SCALAR(ShiftRight, shift_right)
FOURSTROKE_WITH_SCALAR(Axpy, add_product)
FOURSTROKE_UNARY(Exp, exp)
FOURSTROKE_UNARY(Ln, ln)
FOURSTROKE_UNARY(Abs, abs)
FOURSTROKE_UNARY(Sqrt, sqrt)
FOURSTROKE_UNARY(Rsqrt, rsqrt)
FOURSTROKE_UNARY(Reciprocal, reciprocal)
FOURSTROKE_UNARY(Relu, relu)
FOURSTROKE_UNARY(Not, bit_not)

#undef FOURSTROKE_BINARY
#undef FOURSTROKE_WITH_SCALAR
#undef FOURSTROKE_UNARY
// clang-format on

template <class T>
void Duplicate(const LocalTensor<T>& dst, model::Scalar<T> value, int32_t count, Site site = Site()) {
  model::elementwise("Duplicate", model::Operation::copy, model::by_count(count), model::strided(dst),
                     static_cast<double>(value), {}, site);
}

template <class T, bool kSetsMask = true>
void Duplicate(const LocalTensor<T>& dst, model::Scalar<T> value, model::LaneMask mask, uint8_t repeats,
               uint16_t block_stride, uint8_t repeat_stride, Site site = Site()) {
  model::elementwise("Duplicate", model::Operation::copy, model::by_mask<kSetsMask>(mask, repeats),
                     model::strided(dst, block_stride, repeat_stride), static_cast<double>(value), {}, site);
}

template <class T, bool kSetsMask = true>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, uint8_t repeats,
          const CopyRepeatParams& params, Site site = Site()) {
  model::elementwise("Copy", model::Operation::copy, model::by_mask<kSetsMask>(mask, repeats),
                     model::strided(dst, params.dstStride, params.dstRepeatSize),
                     model::strided(src, params.srcStride, params.srcRepeatSize), {}, site);
}

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count, Site site = Site()) {
  model::cast(model::by_count(count), model::strided(dst), model::strided(src), mode, site);
}

template <class T, class U, bool kSetsMask = true>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, model::LaneMask mask, uint8_t repeats,
          const UnaryRepeatParams& params, Site site = Site()) {
  model::cast(model::by_mask<kSetsMask>(mask, repeats), model::strided(dst, params.dstBlkStride, params.dstRepStride),
              model::strided(src, params.srcBlkStride, params.srcRepStride), mode, site);
}

template <class T, class U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             uint32_t count, Site site = Site()) {
  model::compare(model::by_count(count), address_of(dst), model::strided(src0), model::strided(src1), mode, site);
}

template <class T, class U, bool kSetsMask = true>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             model::LaneMask mask, uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {
  model::compare(model::by_mask<kSetsMask>(mask, repeats), address_of(dst),
                 model::strided(src0, params.src0BlkStride, params.src0RepStride),
                 model::strided(src1, params.src1BlkStride, params.src1RepStride), mode, site);
}

template <class T, class U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, CMPMODE mode,
                   uint32_t count, Site site = Site()) {
  model::compare(model::by_count(count), address_of(dst), model::strided(src), static_cast<double>(scalar), mode, site);
}

template <class T, class U>
void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, CMPMODE mode,
              uint32_t count, Site site = Site()) {
  CompareScalar(dst, src, scalar, mode, count, site);
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, uint32_t count, Site site = Site()) {
  model::select(model::by_count(count), model::strided(dst), address_of(bits), model::strided(src0), model::strided(src1),
                mode, site);
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0, model::Scalar<T> scalar,
            SELMODE mode, uint32_t count, Site site = Site()) {
  model::select(model::by_count(count), model::strided(dst), address_of(bits), model::strided(src0),
                static_cast<double>(scalar), mode, site);
}

template <class T>
void CreateVecIndex(const LocalTensor<T>& dst, model::Scalar<T> start, uint32_t count, Site site = Site()) {
  model::count_up(model::by_count(count), model::strided(dst), static_cast<double>(start), site);
}

/// A block for each of eight numbers a repeat.
template <class T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t repeats, const BrcbRepeatParams& params,
          Site site = Site()) {
  model::broadcast_blocks(model::strided(dst, params.dstBlkStride, params.dstRepStride), address_of(src), repeats, site);
}

/// Of 16 by 16 numbers of 16 bits.
template <class T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, Site site = Site()) {
  model::transpose(model::strided(dst), address_of(src), site);
}

/// The offsets count bytes.
template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count, Site site = Site()) {
  model::gather(model::strided(dst), address_of(src).plus(base), address_of(offsets), count, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
