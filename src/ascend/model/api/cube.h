// Ascend C's cube path: L1 to L0, the matrix product, and out of L0C.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

/// All in fractals of 512 bytes.
struct LoadData2DParams {
  uint16_t srcStride = 0;
  bool ifTranspose = false;
  uint8_t repeatTimes = 0;
};

/// mStep by kStep fractals. The strides lie between strips.
struct LoadData2DParamsV2 {
  uint16_t mStep = 0, kStep = 0;
  int32_t srcStride = 0;
  uint16_t dstStride = 0;
  bool ifTranspose = false;
};

/// repeatTimes squares of 32 bytes a side. srcStride counts squares, and dstGap fractals after the first of each.
struct LoadData2dTransposeParams {
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0, dstGap = 0;
};

/// All in fractals of 16 by 2 scales. x runs along the rows or columns of the result, and y along the sum.
struct LoadData2DMxParams {
  uint16_t xStartPosition = 0, yStartPosition = 0;
  uint8_t xStep = 0, yStep = 0;
  uint16_t srcStride = 0, dstStride = 0;
};

struct MmadParams {
  uint16_t m = 0, n = 0, k = 0;
  bool cmatrixInitVal = true;
};

enum class CO2Layout : uint8_t { ROW_MAJOR = 1 };

struct FixpipeConfig {
  CO2Layout format;
  bool isToUB;
};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR, false};

}  // namespace AscendC

namespace fourstroke::ascend::model {

/// srcStride counts rows of L0C, and dstStride elements.
struct FixpipeShape {
  uint16_t nSize, mSize, srcStride;
  uint32_t dstStride;
};

struct MxScales {
  Address source;
  AscendC::LoadData2DMxParams params;
};

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Type type,
               Site site);
void load_squares(const Address& target, const Address& source, const AscendC::LoadData2dTransposeParams& params,
                  Site site);
void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Type type,
                 const std::optional<MxScales>& scales, Site site);
/// E4M3 takes the scales that were loaded with it.
void multiply(const Address& result, const Address& left, const Address& right, const AscendC::MmadParams& params,
              Type type, Site site);
void move_to_gm(const Address& target, const Address& source, const FixpipeShape& shape, bool relu, Site site);
void move_to_ub(const Address& target, const Address& source, const FixpipeShape& shape, uint8_t dual, bool is_to_ub,
                Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

struct FixpipeParamsV220 : model::FixpipeShape {
  FixpipeParamsV220(uint16_t n, uint16_t m, uint16_t source_stride, uint32_t target_stride, bool relu)
      : FixpipeShape{n, m, source_stride, target_stride}, reluEn(relu) {}

  bool reluEn;
};

template <CO2Layout kFormat = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 : model::FixpipeShape {
  FixpipeParamsArch3510(uint16_t n, uint16_t m, uint16_t source_stride, uint32_t target_stride)
      : FixpipeShape{n, m, source_stride, target_stride} {}

  uint8_t dualDstCtl = 0;
};

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params,
              Site site = Site()) {
  model::load_line(address_of(dst), address_of(src), params, model::type_of(T{}), site);
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParamsV2& params,
              Site site = Site()) {
  model::load_matrix(address_of(dst), address_of(src), params, model::type_of(T{}), std::nullopt, site);
}

inline void LoadData(const LocalTensor<fp8_e4m3fn_t>& dst, const LocalTensor<fp8_e4m3fn_t>& src,
                     const LocalTensor<fp8_e8m0_t>& src_mx, const LoadData2DParamsV2& params,
                     const LoadData2DMxParams& mx_params, Site site = Site()) {
  model::load_matrix(address_of(dst), address_of(src), params, model::Type::e4m3,
                     model::MxScales{address_of(src_mx), mx_params}, site);
}

inline void LoadDataWithTranspose(const LocalTensor<int8_t>& dst, const LocalTensor<int8_t>& src,
                                  const LoadData2dTransposeParams& params, Site site = Site()) {
  model::load_squares(address_of(dst), address_of(src), params, site);
}

template <class Sum, class T>
void Mmad(const LocalTensor<Sum>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter, const MmadParams& params,
          Site site = Site()) {
  static_assert(std::is_same_v<T, int8_t> ? std::is_same_v<Sum, int32_t>
                                          : sizeof(T) == 2 && std::is_same_v<Sum, float>);
  model::multiply(address_of(dst), address_of(fm), address_of(filter), params, model::type_of(T{}), site);
}

inline void MmadMx(const LocalTensor<float>& dst, const LocalTensor<fp8_e4m3fn_t>& fm,
                   const LocalTensor<fp8_e4m3fn_t>& filter, const MmadParams& params, Site site = Site()) {
  model::multiply(address_of(dst), address_of(fm), address_of(filter), params, model::Type::e4m3, site);
}

template <class T, class U>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             Site site = Site()) {
  static_assert(std::is_same_v<T, U> && sizeof(T) == 4);
  model::move_to_gm(address_of(dst), address_of(src), params, params.reluEn, site);
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<kConfig.format>& params,
             Site site = Site()) {
  static_assert(std::is_same_v<T, U> && sizeof(T) == 4);
  model::move_to_ub(address_of(dst), address_of(src), params, params.dualDstCtl, kConfig.isToUB, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
