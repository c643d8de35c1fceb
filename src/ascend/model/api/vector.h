// Ascend C's element-wise calls in UB. Most have two forms: with a count, and with a mask, repeats and strides.
#pragma once

#include "ascend/model/api/lanes.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

/// Strides count blocks.
struct GatherMaskParams {
  GatherMaskParams() = default;
  GatherMaskParams(uint8_t block_stride, uint16_t repeats, uint16_t repeat_stride, uint8_t pattern_stride)
      : src0BlockStride(block_stride),
        repeatTimes(repeats),
        src0RepeatStride(repeat_stride),
        src1RepeatStride(pattern_stride) {}

  uint8_t src0BlockStride = 1;
  uint16_t repeatTimes = 0, src0RepeatStride = 8;
  uint8_t src1RepeatStride = 8;
};

}  // namespace AscendC

namespace fourstroke::ascend::model {

// clang-format off
enum class Operation : uint8_t {
  add, subtract, multiply, divide, max, min, bit_and, bit_or, shift_left, shift_right, leaky_relu, add_relu,
  subtract_relu, exp, ln, abs, sqrt, rsqrt, reciprocal, relu, bit_not, copy,
  scale_and_add,  ///< first * target + second
  add_product,    ///< first * second + target
};
// clang-format on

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
/// Of each repeat's `count` elements, packs those whose bit is set, and returns how many that makes. The bits are a
/// tensor's, or without one those of a fixed `pattern`.
uint64_t gather_by_bits(const Strided& target, const Address& source, const Address* bits, uint8_t pattern,
                        uint32_t count, const AscendC::GatherMaskParams& params, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

#define FOURSTROKE_BINARY(Name, operation)                                                                           \
  template <class T>                                                                                                 \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, int32_t count,        \
            Site site = Site()) {                                                                                    \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),              \
                       model::strided(src0), model::strided(src1), site);                                            \
  }                                                                                                                  \
  template <class T, bool kSetsMask = true>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, model::LaneMask mask, \
            uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {                                 \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),                 \
                       model::as_target(dst, params), model::as_first(src0, params), model::as_second(src1, params), \
                       site);                                                                                        \
  }

#define FOURSTROKE_WITH_SCALAR(Name, operation)                                                                  \
  template <class T, bool kSetsMask = true>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, int32_t count,        \
            Site site = Site()) {                                                                                \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),          \
                       model::strided(src), static_cast<double>(scalar), site);                                  \
  }                                                                                                              \
  template <class T, bool kSetsMask = true>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, model::LaneMask mask, \
            uint8_t repeats, const UnaryRepeatParams& params, Site site = Site()) {                              \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),             \
                       model::as_target(dst, params), model::as_first(src, params), static_cast<double>(scalar), \
                       site);                                                                                    \
  }

#define FOURSTROKE_UNARY(Name, operation)                                                                \
  template <class T>                                                                                     \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, Site site = Site()) {   \
    model::elementwise(#Name, model::Operation::operation, model::by_count(count), model::strided(dst),  \
                       model::strided(src), {}, site);                                                   \
  }                                                                                                      \
  template <class T, bool kSetsMask = true>                                                              \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, model::LaneMask mask, uint8_t repeats, \
            const UnaryRepeatParams& params, Site site = Site()) {                                       \
    model::elementwise(#Name, model::Operation::operation, model::by_mask<kSetsMask>(mask, repeats),     \
                       model::as_target(dst, params), model::as_first(src, params), {}, site);           \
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
FOURSTROKE_BINARY(AddRelu, add_relu)
FOURSTROKE_BINARY(SubRelu, subtract_relu)
FOURSTROKE_WITH_SCALAR(Adds, add)
FOURSTROKE_WITH_SCALAR(Muls, multiply)
FOURSTROKE_WITH_SCALAR(Maxs, max)
FOURSTROKE_WITH_SCALAR(Mins, min)
FOURSTROKE_WITH_SCALAR(LeakyRelu, leaky_relu)
FOURSTROKE_WITH_SCALAR(ShiftLeft, shift_left)
FOURSTROKE_WITH_SCALAR(ShiftRight, shift_right)
#if !defined(__NPU_ARCH__) || __NPU_ARCH__ == 3510
FOURSTROKE_WITH_SCALAR(Subs, subtract)
FOURSTROKE_WITH_SCALAR(Divs, divide)
#endif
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

// These two may add products of halves to floats.

template <class T, class U>
void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1, int32_t count,
               Site site = Site()) {
  model::elementwise("MulAddDst", model::Operation::add_product, model::by_count(count), model::strided(dst),
                     model::strided(src0), model::strided(src1), site);
}

template <class T, class U, bool kSetsMask = true>
void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1, model::LaneMask mask,
               uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {
  model::elementwise("MulAddDst", model::Operation::add_product, model::by_mask<kSetsMask>(mask, repeats),
                     model::as_target(dst, params), model::as_first(src0, params), model::as_second(src1, params),
                     site);
}

template <class T, class U>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, model::Scalar<U> scalar, int32_t count,
          Site site = Site()) {
  model::elementwise("Axpy", model::Operation::add_product, model::by_count(count), model::strided(dst),
                     model::strided(src), static_cast<double>(scalar), site);
}

template <class T, class U, bool kSetsMask = true>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, model::Scalar<U> scalar, model::LaneMask mask,
          uint8_t repeats, const UnaryRepeatParams& params, Site site = Site()) {
  model::elementwise("Axpy", model::Operation::add_product, model::by_mask<kSetsMask>(mask, repeats),
                     model::as_target(dst, params), model::as_first(src, params), static_cast<double>(scalar), site);
}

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
  model::cast(model::by_mask<kSetsMask>(mask, repeats), model::as_target(dst, params), model::as_first(src, params),
              mode, site);
}

template <class T, class U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             uint32_t count, Site site = Site()) {
  model::compare(model::by_count(count), address_of(dst), model::strided(src0), model::strided(src1), mode, site);
}

template <class T, class U, bool kSetsMask = true>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             model::LaneMask mask, uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {
  model::compare(model::by_mask<kSetsMask>(mask, repeats), address_of(dst), model::as_first(src0, params),
                 model::as_second(src1, params), mode, site);
}

#define FOURSTROKE_COMPARE_WITH_SCALAR(Name)                                                                        \
  template <class T, class U>                                                                                       \
  void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, CMPMODE mode,            \
            uint32_t count, Site site = Site()) {                                                                   \
    model::compare(model::by_count(count), address_of(dst), model::strided(src), static_cast<double>(scalar), mode, \
                   site);                                                                                           \
  }                                                                                                                 \
  template <class T, class U, bool kSetsMask = true>                                                                \
  void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, model::Scalar<T> scalar, CMPMODE mode,            \
            model::LaneMask mask, uint8_t repeats, const UnaryRepeatParams& params, Site site = Site()) {           \
    model::compare(model::by_mask<kSetsMask>(mask, repeats), address_of(dst), model::as_first(src, params),         \
                   static_cast<double>(scalar), mode, site);                                                        \
  }

// clang-format off
FOURSTROKE_COMPARE_WITH_SCALAR(CompareScalar)
FOURSTROKE_COMPARE_WITH_SCALAR(Compares)

#undef FOURSTROKE_COMPARE_WITH_SCALAR
// clang-format on

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, uint32_t count, Site site = Site()) {
  model::select(model::by_count(count), model::strided(dst), address_of(bits), model::strided(src0),
                model::strided(src1), mode, site);
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0, model::Scalar<T> scalar,
            SELMODE mode, uint32_t count, Site site = Site()) {
  model::select(model::by_count(count), model::strided(dst), address_of(bits), model::strided(src0),
                static_cast<double>(scalar), mode, site);
}

template <class T, class U, bool kSetsMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, model::LaneMask mask, uint8_t repeats,
            const BinaryRepeatParams& params, Site site = Site()) {
  model::select(model::by_mask<kSetsMask>(mask, repeats), model::as_target(dst, params), address_of(bits),
                model::as_first(src0, params), model::as_second(src1, params), mode, site);
}

template <class T, class U, bool kSetsMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0, model::Scalar<T> scalar,
            SELMODE mode, model::LaneMask mask, uint8_t repeats, const BinaryRepeatParams& params, Site site = Site()) {
  model::select(model::by_mask<kSetsMask>(mask, repeats), model::as_target(dst, params), address_of(bits),
                model::as_first(src0, params), static_cast<double>(scalar), mode, site);
}

template <class T>
void CreateVecIndex(const LocalTensor<T>& dst, model::Scalar<T> start, uint32_t count, Site site = Site()) {
  model::count_up(model::by_count(count), model::strided(dst), static_cast<double>(start), site);
}

/// A block for each of eight numbers a repeat.
template <class T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t repeats, const BrcbRepeatParams& params,
          Site site = Site()) {
  model::broadcast_blocks(model::strided(dst, params.dstBlkStride, params.dstRepStride), address_of(src), repeats,
                          site);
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

template <class T, class U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& bits, bool counts,
                uint32_t count, const GatherMaskParams& params, uint64_t& gathered, Site site = Site()) {
  gathered = model::gather_by_bits(model::strided(dst), address_of(src), &address_of(bits), 0,
                                   counts ? count : 256 / sizeof(T), params, site);
}

template <class T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t pattern, bool counts, uint32_t count,
                const GatherMaskParams& params, uint64_t& gathered, Site site = Site()) {
  gathered = model::gather_by_bits(model::strided(dst), address_of(src), nullptr, pattern,
                                   counts ? count : 256 / sizeof(T), params, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
