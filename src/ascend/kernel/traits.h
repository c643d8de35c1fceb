// What is fixed when the kernel is compiled.
#pragma once

// Comes first: it defines the attribute that makes the shared headers callable on the device.
#include <kernel_operator.h>

#include "plan/ascend/tasks.h"

namespace fourstroke::ascend::kernel {

using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::PipeBarrier;

/// The 910B.
struct Arch2201 {
  static constexpr uint8_t kSyncMode = 2;  ///< One flag joins the cube core with both vector cores.
  static constexpr bool kHasDirectPaths = false;
  static constexpr bool kLoadsWholeMatrices = false;
};

/// The 950.
struct Arch3510 {
  static constexpr uint8_t kSyncMode = 4;        ///< Each vector core has flags of its own.
  static constexpr bool kHasDirectPaths = true;  ///< L0C to UB, and UB to L1.
  static constexpr bool kLoadsWholeMatrices = true;
  /// The default configuration takes any destination for GM.
  static constexpr AscendC::FixpipeConfig kFixpipeToUb{AscendC::CO2Layout::ROW_MAJOR, true};
};

/// A build target fixes the architecture and the element type. Each target holds the hand-off variants, which change
/// the hot path. Everything else is read from TilingData.
template <class ArchType, class ElementType, bool kIsOnChip>
struct KernelTraits {
  using Arch = ArchType;
  using Element = ElementType;  ///< Of Q, K, V, P and the output. Scores and sums are float.
  static constexpr bool kOnChip = kIsOnChip;  ///< S, P and PV pass between the cores without touching GM.
};

struct Arguments {
  GM_ADDR q;
  GM_ADDR k;
  GM_ADDR v;
  GM_ADDR sequences;   ///< int64 [batch, kSequenceFields]
  GM_ADDR pages;       ///< int64 [batch, TilingData::pages]
  GM_ADDR block_mask;  ///< A byte for each block.
  GM_ADDR out;
  GM_ADDR lse;
  GM_ADDR workspace;
};

}  // namespace fourstroke::ascend::kernel
