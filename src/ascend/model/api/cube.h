// Ascend C's cube path: L1 to L0, the matrix product, and out of L0C.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

enum QuantMode_t : uint8_t { NoQuant = 0, F322F16 = 1, F322BF16 = 16 };

namespace AscendC {

/// All in fractals of 512 bytes.
struct LoadData2DParams {
  LoadData2DParams() = default;
  LoadData2DParams(uint16_t start, uint8_t repeats, uint16_t source_stride, uint8_t stream, uint16_t target_gap,
                   bool transposes, uint8_t address_mode)
      : startIndex(start),
        dstGap(target_gap),
        srcStride(source_stride),
        ifTranspose(transposes),
        repeatTimes(repeats),
        sid(stream),
        addrMode(address_mode) {}

  uint16_t startIndex = 0, dstGap = 0, srcStride = 0;
  bool ifTranspose = false;
  uint8_t repeatTimes = 0, sid = 0, addrMode = 0;
};

using LoadData2dParams = LoadData2DParams;

/// repeatTimes squares. startIndex and srcStride count squares, and the gaps fractals.
struct LoadData2dTransposeParams {
  LoadData2dTransposeParams() = default;
  LoadData2dTransposeParams(uint16_t start, uint8_t repeats, uint16_t source_stride, uint16_t target_gap,
                            uint16_t fractal_gap)
      : startIndex(start),
        repeatTimes(repeats),
        srcStride(source_stride),
        dstGap(target_gap),
        dstFracGap(fractal_gap) {}

  uint16_t startIndex = 0;
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0, dstGap = 0, dstFracGap = 0;
};

struct MmadParams {
  MmadParams() = default;
  MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, uint8_t unit_flag, bool from_bias, bool starts_at_zero)
      : m(rows), n(columns), k(depth), unitFlag(unit_flag), cmatrixSource(from_bias), cmatrixInitVal(starts_at_zero) {}

  MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, bool adds, int32_t /*offset*/, bool /*sparse*/,
             bool /*winograd_a*/, bool /*winograd_b*/)
      : m(rows), n(columns), k(depth), isBias(adds) {}

  uint16_t m = 0, n = 0, k = 0;
  bool isBias = false;
  uint8_t unitFlag = 0;
  bool cmatrixSource = false, cmatrixInitVal = true;
  bool disableGemv = false;
};

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };

struct FixpipeConfig {
  constexpr FixpipeConfig(CO2Layout layout, bool to_ub = false) : format(layout), isToUB(to_ub) {}

  CO2Layout format;
  bool isToUB;
};
inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ}, CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

}  // namespace AscendC

namespace fourstroke::ascend::model {

/// srcStride counts rows of L0C, and dstStride elements.
struct FixpipeShape {
  uint16_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  uint8_t unitFlag = 0;
  uint64_t deqScalar = 0;  ///< For kinds of quantPre that the model lacks.
  bool isChannelSplit = false;
};

/// How Fixpipe lays out its result in GM or L1.
struct FixpipeTarget {
  AscendC::CO2Layout layout;
  bool is_v220;  ///< In NZ, its dstStride counts blocks.
  uint16_t matrices = 1;
};

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Type type,
               Site site);
void load_squares(const Address& target, const Address& source, const AscendC::LoadData2dTransposeParams& params,
                  Type type, Site site);
/// E4M3 takes the scales that were loaded with it.
void multiply(const Address& result, Type sums, const Address& left, const Address& right, const Address* bias,
              const AscendC::MmadParams& params, Type type, Site site);
void move_out(const Address& target, Type to, const Address& source, Type from, const FixpipeShape& shape,
              const FixpipeTarget& form, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

struct FixpipeParamsV220 : model::FixpipeShape {
  FixpipeParamsV220() = default;
  FixpipeParamsV220(uint16_t n, uint16_t m, uint16_t source_stride, uint32_t target_stride, bool relu)
      : FixpipeShape{n, m, source_stride, target_stride, relu} {}
  FixpipeParamsV220(uint16_t n, uint16_t m, uint16_t source_stride, uint32_t target_stride, bool relu,
                    QuantMode_t quantization, int64_t scale, uint16_t matrices, uint16_t source_matrix_stride,
                    uint16_t target_matrix_stride, uint8_t unit_flag, bool splits_channels = false)
      : FixpipeShape{n,
                     m,
                     source_stride,
                     target_stride,
                     relu,
                     quantization,
                     unit_flag,
                     static_cast<uint64_t>(scale),
                     splits_channels},
        ndNum(matrices),
        srcNdStride(source_matrix_stride),
        dstNdStride(target_matrix_stride) {}

  uint16_t ndNum = 1, srcNdStride = 0, dstNdStride = 0;
};

template <class T>
void LoadData(const LocalTensor<T>& dst, const model::Elements<T>& src, const LoadData2DParams& params,
              Site site = Site()) {
  model::load_line(address_of(dst), address_of(src), params, model::kTypeOf<T>, site);
}

template <class T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params, Site site = Site()) {
  model::load_squares(address_of(dst), address_of(src), params, model::kTypeOf<T>, site);
}

template <class Sum, class T, class Same = T>
void Mmad(const LocalTensor<Sum>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter, const MmadParams& params,
          Site site = Site()) {
  static_assert(model::kTypeOf<T> != model::Type::e4m3, "the model lacks Mmad of 8-bit floats without scales");
  model::multiply(address_of(dst), model::kTypeOf<Sum>, address_of(fm), address_of(filter), nullptr, params,
                  model::kTypeOf<T>, site);
}

template <class Sum, class T, class Same = T, class Bias = Sum>
void Mmad(const LocalTensor<Sum>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter,
          const LocalTensor<Sum>& bias, const MmadParams& params, Site site = Site()) {
  static_assert(model::kTypeOf<T> != model::Type::e4m3, "the model lacks Mmad of 8-bit floats without scales");
  model::multiply(address_of(dst), model::kTypeOf<Sum>, address_of(fm), address_of(filter), &address_of(bias), params,
                  model::kTypeOf<T>, site);
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const model::Elements<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             Site site = Site()) {
  model::move_out(address_of(dst), model::kTypeOf<T>, address_of(src), model::kTypeOf<U>, params,
                  {kConfig.format, true, params.ndNum}, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
