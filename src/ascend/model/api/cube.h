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

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Site site);
void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Site site);
void multiply(const Address& result, const Address& left, const Address& right, const AscendC::MmadParams& params,
              Format format, Site site);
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
  static_assert(sizeof(T) == 2);
  model::load_line(address_of(dst), address_of(src), params, site);
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParamsV2& params,
              Site site = Site()) {
  static_assert(sizeof(T) == 2);
  model::load_matrix(address_of(dst), address_of(src), params, site);
}

template <class T>
void Mmad(const LocalTensor<float>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter,
          const MmadParams& params, Site site = Site()) {
  model::multiply(address_of(dst), address_of(fm), address_of(filter), params, model::format_of(T{}), site);
}

template <class T, class U>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             Site site = Site()) {
  static_assert(std::is_same_v<T, float> && std::is_same_v<U, float>);
  model::move_to_gm(address_of(dst), address_of(src), params, params.reluEn, site);
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<kConfig.format>& params,
             Site site = Site()) {
  static_assert(std::is_same_v<T, float> && std::is_same_v<U, float>);
  model::move_to_ub(address_of(dst), address_of(src), params, params.dualDstCtl, kConfig.isToUB, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
