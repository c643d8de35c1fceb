// S, P and PV on their way between the cube core and its two vector cores: on chip, or through GM.
#pragma once

#include "ascend/kernel/buffers.h"

namespace fourstroke::ascend::kernel {

/// `cores` are those that work. In mode 2 a flag always joins both, so there an idle one has to keep step.
template <class Arch, pipe_t kPipe>
__aicore__ inline void signal_vector_cores(uint16_t flag, uint32_t cores) {
  AscendC::CrossCoreSetFlag<Arch::kSyncMode, kPipe>(flag);
  if (Arch::kSyncMode == 4 && cores > 1) AscendC::CrossCoreSetFlag<Arch::kSyncMode, kPipe>(flag + kSecondVectorCore);
}

template <class Arch, pipe_t kPipe>
__aicore__ inline void await_vector_cores(uint16_t flag, uint32_t cores) {
  AscendC::CrossCoreWaitFlag<Arch::kSyncMode, kPipe>(flag);
  if (Arch::kSyncMode == 4 && cores > 1) AscendC::CrossCoreWaitFlag<Arch::kSyncMode, kPipe>(flag + kSecondVectorCore);
}

/// Rows that a vector core takes at once. The first core has the upper half of a tile, the second the lower.
struct Slice {
  uint32_t row = 0;        ///< In the task.
  uint32_t local_row = 0;  ///< In this core's half.
  uint32_t rows = 0;
};

/// The route of S or of PV. A cross-core flag is a counter, so one id in each direction serves all slots.
struct Route {
  const Buffer& buffer;
  uint32_t workspace_stride;
  uint16_t ready, free;  ///< Flag ids.
  uint64_t workspace;
  uint32_t core, vector_cores;
};

__aicore__ inline Route score_route(const TilingData& tiling, uint64_t workspace, uint32_t core) {
  return {tiling.layout.scores, tiling.score_stride, kScoresReady, kScoresFree, workspace, core, tiling.vector_cores};
}

__aicore__ inline Route product_route(const TilingData& tiling, uint64_t workspace, uint32_t core) {
  return {tiling.layout.products, tiling.product_stride, kProductsReady, kProductsFree, workspace, core,
          tiling.vector_cores};
}

/// The cube core's end of a route.
template <class Traits>
class Sender {
  using Arch = typename Traits::Arch;

 public:
  __aicore__ explicit Sender(const Route& route) : route_(route) {}

  /// Moves columns [column, column + columns) of a result that is `width` wide out of L0C.
  template <class T>
  __aicore__ void send(const LocalTensor<T>& result, uint32_t rows, uint32_t column, uint32_t columns, uint32_t width) {
    if (column == 0) claim();
    if constexpr (Traits::kOnChip) {
      Arch::template move_to_ub<Arch::kFixpipeToUb>(local_slot<T>(route_.buffer, slot_)[column], result, rows, columns,
                                                    width, route_.vector_cores);
    } else {
      const AscendC::FixpipeParamsV220 params(columns, rows, rows, route_.workspace_stride, false);
      const auto target = workspace_slot<T>(route_.workspace, route_.buffer, route_.core, slot_);
      AscendC::Fixpipe<T, T>(target[column], result, params);
    }
    if (column + columns == width) {
      signal_vector_cores<Arch, PIPE_FIX>(route_.ready, route_.vector_cores);
      slot_ = next_slot(slot_, route_.buffer.slots);
    }
  }

  __aicore__ void drain() {
    for (uint32_t slot = 0; slot < used_; ++slot) await_vector_cores<Arch, PIPE_FIX>(route_.free, route_.vector_cores);
  }

 private:
  __aicore__ void claim() {
    if (used_ == route_.buffer.slots) {
      await_vector_cores<Arch, PIPE_FIX>(route_.free, route_.vector_cores);
    } else {
      ++used_;
    }
  }

  Route route_;
  uint32_t slot_ = 0;
  uint32_t used_ = 0;
};

/// A vector core's end of a route. Between begin_tile() and end_tile(), each slice is opened and closed once.
template <class Traits>
class Receiver {
  static constexpr uint8_t kMode = Traits::Arch::kSyncMode;
  static constexpr pipe_t kReader = Traits::kOnChip ? PIPE_V : PIPE_MTE2;

 public:
  __aicore__ Receiver(const Route& route, const Buffer& inbox, InboundRing& inbox_ring)
      : route_(route), inbox_(inbox), inbox_ring_(inbox_ring) {}

  __aicore__ void begin_tile() { AscendC::CrossCoreWaitFlag<kMode, kReader>(route_.ready); }

  /// The slice in UB, its rows `width` apart. A slice that is not `wanted` is not fetched.
  __aicore__ LocalTensor<float> open(const Slice& slice, uint32_t width, bool wanted = true) {
    if constexpr (Traits::kOnChip) {
      return local_slot<float>(route_.buffer, slot_)[slice.local_row * width];
    } else {
      const auto target = local_slot<float, kInbound>(inbox_, inbox_ring_.claim());
      const auto source = workspace_slot<float>(route_.workspace, route_.buffer, route_.core, slot_);
      const uint32_t stride = route_.workspace_stride;
      if (wanted)
        AscendC::DataCopy(target, source[slice.row * stride], row_copy<float>(slice.rows, width, stride, width));
      inbox_ring_.hand_over();
      return target;
    }
  }

  __aicore__ void close() {
    if constexpr (!Traits::kOnChip) inbox_ring_.release();
  }

  __aicore__ void end_tile() {
    AscendC::CrossCoreSetFlag<kMode, kReader>(route_.free);
    slot_ = next_slot(slot_, route_.buffer.slots);
  }

 private:
  Route route_;
  const Buffer& inbox_;
  InboundRing& inbox_ring_;
  uint32_t slot_ = 0;
};

}  // namespace fourstroke::ascend::kernel
