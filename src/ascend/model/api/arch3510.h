// The names that only the 950 has. As with the vendor's headers, a build for the 910B does not see them.
#pragma once

#include "ascend/model/api/cube.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

/// Kernels only move these, and leave all arithmetic to the pipes.
struct fp8_e4m3fn_t {
  uint8_t bits;
};
struct fp8_e8m0_t {
  uint8_t bits;
};

namespace AscendC {

/// mStep by kStep fractals. The strides lie between strips.
struct LoadData2DParamsV2 {
  LoadData2DParamsV2() = default;
  LoadData2DParamsV2(uint32_t m_start, uint32_t k_start, uint16_t m_step, uint16_t k_step, int32_t source_stride,
                     uint16_t target_stride, bool transposes, uint8_t stream)
      : mStartPosition(m_start),
        kStartPosition(k_start),
        mStep(m_step),
        kStep(k_step),
        srcStride(source_stride),
        dstStride(target_stride),
        ifTranspose(transposes),
        sid(stream) {}

  uint32_t mStartPosition = 0, kStartPosition = 0;
  uint16_t mStep = 0, kStep = 0;
  int32_t srcStride = 0;
  uint16_t dstStride = 0;
  bool ifTranspose = false;
  uint8_t sid = 0;
};

/// All in fractals of 16 by 2 scales. x runs along the rows or columns of the result, and y along the sum.
struct LoadData2DMxParams {
  uint16_t xStartPosition = 0, yStartPosition = 0;
  uint8_t xStep = 0, yStep = 0;
  uint16_t srcStride = 0, dstStride = 0;
};

template <CO2Layout kFormat = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 : model::FixpipeShape {
  FixpipeParamsArch3510() = default;
  FixpipeParamsArch3510(uint16_t n, uint16_t m, uint16_t source_stride, uint32_t target_stride)
      : FixpipeShape{n, m, source_stride, target_stride} {}

  uint8_t dualDstCtl = 0;
  bool subBlockId = false;
};

template <CO2Layout kFormat = CO2Layout::ROW_MAJOR>
using FixpipeParamsC310 = FixpipeParamsArch3510<kFormat>;

}  // namespace AscendC

namespace fourstroke::ascend::model {

template <>
inline constexpr Type kTypeOf<fp8_e4m3fn_t> = Type::e4m3;

struct MxScales {
  Address source;
  AscendC::LoadData2DMxParams params;
};

void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Type type,
                 const MxScales* scales, Site site);
void move_to_ub(const Address& target, Type to, const Address& source, Type from,
                const AscendC::FixpipeParamsArch3510<>& params, bool is_to_ub, Site site);
/// Returns the old value.
double add_atomically(const Address& address, Type type, double value, Site site);
/// Bit 48 of the control register, negated.
bool& saturates();

}  // namespace fourstroke::ascend::model

namespace AscendC {

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParamsV2& params,
              Site site = Site()) {
  model::load_matrix(address_of(dst), address_of(src), params, model::kTypeOf<T>, nullptr, site);
}

inline void LoadData(const LocalTensor<fp8_e4m3fn_t>& dst, const LocalTensor<fp8_e4m3fn_t>& src,
                     const LocalTensor<fp8_e8m0_t>& src_mx, const LoadData2DParamsV2& params,
                     const LoadData2DMxParams& mx_params, Site site = Site()) {
  const model::MxScales scales{address_of(src_mx), mx_params};
  model::load_matrix(address_of(dst), address_of(src), params, model::Type::e4m3, &scales, site);
}

inline void MmadMx(const LocalTensor<float>& dst, const LocalTensor<fp8_e4m3fn_t>& fm,
                   const LocalTensor<fp8_e4m3fn_t>& filter, const MmadParams& params, Site site = Site()) {
  model::multiply(address_of(dst), model::Type::float32, address_of(fm), address_of(filter), nullptr, params,
                  model::Type::e4m3, site);
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<>& params,
             Site site = Site()) {
  static_assert(kConfig.format == CO2Layout::ROW_MAJOR, "the model lacks Fixpipe into UB in the NZ layout");
  model::move_to_ub(address_of(dst), model::kTypeOf<T>, address_of(src), model::kTypeOf<U>, params, kConfig.isToUB,
                    site);
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<kConfig.format>& params,
             Site site = Site()) {
  model::move_out(address_of(dst), model::kTypeOf<T>, address_of(src), model::kTypeOf<U>, params,
                  {kConfig.format, false}, site);
}

template <class T>
T AtomicAdd(T* address, T value, Site site = Site()) {
  static_assert(sizeof(T) == 4, "the model lacks AtomicAdd of 64 bits");
  return static_cast<T>(model::add_atomically(model::global_address(address), model::kTypeOf<T>, value, site));
}

template <int8_t kFirst, int8_t kLast>
void SetCtrlSpr(int64_t value) {
  static_assert(kFirst == 48 && kLast == 48, "the model lacks SetCtrlSpr for any bit but 48");
  model::saturates() = value == 0;
}

template <int8_t kFirst, int8_t kLast>
int64_t GetCtrlSpr() {
  static_assert(kFirst == 48 && kLast == 48, "the model lacks GetCtrlSpr for any bit but 48");
  return model::saturates() ? 0 : 1;
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
