// What differs between the two architectures. Every name that only the 950 has is in this file.
#pragma once

// No strided call of this kernel reads what one of its earlier repeats wrote, so the 950 needs no barrier between them.
#ifndef NO_OVERLAP_IN_MULTI_REPEAT
#define NO_OVERLAP_IN_MULTI_REPEAT
#endif

// Comes first: it defines the attributes that make the shared headers callable on the device.
#include <kernel_operator.h>

#include "plan/ascend/tasks.h"

namespace fourstroke::ascend::kernel {

using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::PipeBarrier;

/// A matrix on its way from L1 to L0, in fractals.
struct FractalLoad {
  uint32_t bands, strips, source_stride, target_stride;
  bool transposes;
};

/// The 910B.
struct Arch2201 {
  static constexpr uint8_t kSyncMode = 2;  ///< One flag joins the cube core with both vector cores.
  static constexpr bool kHasDirectPaths = false;
  static constexpr bool kLoadsWholeMatrices = false;
  static constexpr bool kHasMx = false;
  static constexpr bool kCastsBetweenHalves = false;
  static constexpr bool kHasQuickFma = false;  ///< FusedMulAdd takes longer than Mul and Add.
  static constexpr bool kHasAtomics = false;

  __aicore__ static int64_t stop_saturating() { return 0; }
  __aicore__ static void restore_saturation(int64_t /*old*/) {}
};

// `if constexpr` would not hide these names from a build for the 910B. The build says which architecture it is for,
// since __NPU_ARCH__ is not defined while the host's part is compiled. The model compiles both at once.
#if !defined(FOURSTROKE_ASCEND_ARCH) || FOURSTROKE_ASCEND_ARCH == 3510

/// The 950.
struct Arch3510 {
  using Fp8 = fp8_e4m3fn_t;
  static constexpr uint8_t kSyncMode = 4;        ///< Each vector core has flags of its own.
  static constexpr bool kHasDirectPaths = true;  ///< L0C to UB, and UB to L1.
  static constexpr bool kLoadsWholeMatrices = true;
  static constexpr bool kHasMx = true;  ///< 8-bit floats, and products that take their scales.
  static constexpr bool kCastsBetweenHalves = true;
  static constexpr bool kHasQuickFma = true;
  static constexpr bool kHasAtomics = true;
  /// Without this configuration, Fixpipe takes its destination to be an address in GM.
  static constexpr AscendC::FixpipeConfig kFixpipeToUb{AscendC::CO2Layout::ROW_MAJOR, true};

  /// Left alone, casts would turn NaN into 0 and infinity into a number. The setting outlives the kernel.
  __aicore__ static int64_t stop_saturating() {
    const int64_t old = AscendC::GetCtrlSpr<48, 48>();
    AscendC::SetCtrlSpr<48, 48>(1);
    return old;
  }
  __aicore__ static void restore_saturation(int64_t old) { AscendC::SetCtrlSpr<48, 48>(old); }

  template <const AscendC::FixpipeConfig& kConfig, class T>
  __aicore__ static void move_to_ub(const LocalTensor<T>& target, const LocalTensor<T>& result, uint32_t rows,
                                    uint32_t columns, uint32_t width, uint32_t vector_cores) {
    AscendC::FixpipeParamsArch3510<AscendC::CO2Layout::ROW_MAJOR> params(columns, rows, rows, width);
    params.dualDstCtl = vector_cores == kVectorCores ? 1 : 0;  // Half of the rows to each, or all to the first.
    AscendC::Fixpipe<T, T, kConfig>(target, result, params);
  }

  template <class T>
  __aicore__ static void load(const LocalTensor<T>& target, const LocalTensor<T>& source, const FractalLoad& shape) {
    AscendC::LoadData(target, source, params_of(shape));
  }

  /// The scales are fractals of 16 by one pair. `outer` runs along the result, and `inner` along the sum.
  __aicore__ static void load_with_scales(const LocalTensor<Fp8>& target, const LocalTensor<Fp8>& source,
                                          const FractalLoad& shape, const LocalTensor<uint16_t>& scales,
                                          uint32_t first_outer, KeyRange inner, uint32_t scale_stride) {
    AscendC::LoadData2DMxParams params;
    params.xStartPosition = first_outer;
    params.yStartPosition = inner.first;
    params.xStep = shape.target_stride;
    params.yStep = inner.count;
    params.srcStride = scale_stride;
    params.dstStride = inner.count;
    AscendC::LoadData(target, source, scales.ReinterpretCast<fp8_e8m0_t>(), params_of(shape), params);
  }

  __aicore__ static void multiply_with_scales(const LocalTensor<float>& result, const LocalTensor<Fp8>& left,
                                              const LocalTensor<Fp8>& right, const AscendC::MmadParams& params) {
    AscendC::MmadMx(result, left, right, params);
  }

  /// These three pass by the scalar unit's cache, which is not coherent with other cores.
  __aicore__ static uint32_t count_up(__gm__ uint32_t* counter) { return AscendC::AtomicAdd(counter, 1U); }
  __aicore__ static uint32_t read_word(__gm__ uint32_t* address) { return AscendC::ReadGmByPassDCache(address); }
  __aicore__ static void write_word(__gm__ uint32_t* address, uint32_t word) {
    AscendC::WriteGmByPassDCache(address, word);
    AscendC::DataSyncBarrier<AscendC::MemDsbT::DDR>();
  }

 private:
  __aicore__ static AscendC::LoadData2DParamsV2 params_of(const FractalLoad& shape) {
    AscendC::LoadData2DParamsV2 params;
    params.mStep = shape.bands;
    params.kStep = shape.strips;
    params.srcStride = static_cast<int32_t>(shape.source_stride);
    params.dstStride = shape.target_stride;
    params.ifTranspose = shape.transposes;
    return params;
  }
};

#endif

/// A build fixes the architecture. It holds the variants of type, hand-off and numbers, which change the hot path.
/// Everything else is read from TilingData.
template <class ArchType, class CubeType, bool kIsOnChip, Numbers kKind = Numbers::plain>
struct KernelTraits {
  using Arch = ArchType;
  using Element = CubeType;                             ///< Of Q, K, V and P in the cube.
  static constexpr bool kOnChip = kIsOnChip;            ///< S, P and PV pass between the cores without touching GM.
  static constexpr bool kMx = kKind == Numbers::mxfp8;  ///< The cube applies the scales.
  static constexpr bool kIntegers = kKind == Numbers::int8;  ///< S and PV come as int32.
  static constexpr bool kWidens = kKind == Numbers::antiquant;
  static constexpr bool kScaled = kIntegers || kWidens;   ///< The vector cores apply the scales.
  static constexpr uint32_t kPlanes = kIntegers ? 2 : 1;  ///< Of P: see Int8Scales.
};

}  // namespace fourstroke::ascend::kernel
