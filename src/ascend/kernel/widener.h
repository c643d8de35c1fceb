// V0, AntiQuant's extra stroke: the cube takes no mixed types, so the vector cores widen the codes of K and V for it.
#pragma once

#include <type_traits>

#include "ascend/kernel/rows.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

/// Codes are exact in 16 bits. Only K's scales along the width are applied here, as C1 sums over them.
template <class Traits>
class Widener {
  using Element = typename Traits::Element;

 public:
  __aicore__ Widener(const TilingData& tiling, const KernelArguments& arguments, uint32_t core, InboundRing& inbox_ring,
                     OutboundRing& outbox_ring)
      : tiling_(tiling),
        layout_(tiling.layout),
        arguments_(arguments),
        core_(core),
        inbox_ring_(inbox_ring),
        outbox_ring_(outbox_ring) {
    if (!Traits::kWidens || tiling.output != OutputType::int8) return;
    // Rows are then padded beyond what a copy fills, and the whole of them is widened.
    for (uint32_t slot = 0; slot < layout_.side_inbox.slots; ++slot)
      clear_bytes(local_slot<uint8_t>(layout_.side_inbox, slot), layout_.side_inbox.slot_bytes);
    inbox_ring_.await_all_work();
  }

  /// The vector cores that work share the keys.
  __aicore__ void widen(const Tile& tile, uint32_t half_index, bool values) {
    const uint32_t width = values ? tiling_.padded_v_dim : tiling_.padded_dim;
    const bool scaled = !values && tiling_.scales.key_columns.slots != 0;
    const uint32_t share = tile.padded_keys() / tiling_.vector_cores;
    const uint32_t end = least((half_index + 1) * share, tile.keys);
    const uint32_t most = widened_rows(tiling_.block_kv, width);
    vector_barrier();  // V1 may still be using the scratch.
    const uint32_t begin = half_index * share;
    for (uint32_t row = begin < tile.skipped ? tile.skipped : begin; row < end; row += most) {
      const uint32_t rows = least(most, end - row);
      const auto codes = local_slot<int8_t, kInbound>(layout_.side_inbox, inbox_ring_.claim());
      const auto factors = codes[rows * width].template ReinterpretCast<float>();
      fetch(codes, tile.task, {tile.first_key + row, rows}, values);
      if (scaled) {
        const auto staged =
            workspace_slot<float>(arguments_.workspace, tiling_.scales.key_columns, head_owner(tiling_, tile.task));
        AscendC::DataCopy(factors, staged, flat_copy<float>(width));
      }
      inbox_ring_.hand_over();
      const auto wide = local_slot<Element, kOutbound>(layout_.outbox, outbox_ring_.claim());
      convert(wide, codes, scaled ? &factors : nullptr, rows, width);
      vector_barrier();
      inbox_ring_.release();
      outbox_ring_.hand_over();
      const auto target = widened_tile<Element>(tiling_, arguments_.workspace, core_, tile, values);
      AscendC::DataCopy(target[row * width], wide, flat_copy<Element>(rows * width));
      outbox_ring_.release();
    }
  }

 private:
  /// The cube never loads a row's padding.
  __aicore__ void fetch(const LocalTensor<int8_t>& codes, const Task& task, KeyRange keys, bool values) const {
    const Array& source = values ? arguments_.v : arguments_.k;
    const uint32_t width = values ? tiling_.v_head_dim : tiling_.head_dim;
    const uint32_t pitch = values ? tiling_.padded_v_dim : tiling_.padded_dim;
    for (uint32_t row = 0; row < keys.count;) {
      const KeyRun run = key_run_at(tiling_, arguments_.block_table, task, keys.first + row, keys.count - row);
      copy_in(codes[row * pitch].ReinterpretCast<uint8_t>(),
              global_tensor<uint8_t>(source, offset_of(source, run.batch, task.kv_head, run.token)),
              {run.keys, width, source.token, pitch});
      row += run.keys;
    }
  }

  /// int8 is cast to float16 alone, and from there only the 950 goes straight to bfloat16.
  __aicore__ void convert(const LocalTensor<Element>& wide, const LocalTensor<int8_t>& codes,
                          const LocalTensor<float>* factors, uint32_t rows, uint32_t width) const {
    using AscendC::RoundMode;
    const uint32_t count = rows * width;
    const auto floats = local_slot<float>(layout_.scratch);
    const auto halves = floats[count].template ReinterpretCast<half>();
    if constexpr (std::is_same_v<Element, half>) {
      if (factors == nullptr) return AscendC::Cast(wide, codes, RoundMode::CAST_NONE, count);
    }
    AscendC::Cast(halves, codes, RoundMode::CAST_NONE, count);
    vector_barrier();
    if constexpr (Traits::Arch::kCastsBetweenHalves && !std::is_same_v<Element, half>) {
      if (factors == nullptr) return AscendC::Cast(wide, halves, RoundMode::CAST_RINT, count);
    }
    AscendC::Cast(floats, halves, RoundMode::CAST_NONE, count);
    vector_barrier();
    if (factors != nullptr) scale_columns(floats, *factors, rows, width);
    vector_barrier();
    AscendC::Cast(wide, floats, RoundMode::CAST_RINT, count);
  }

  const TilingData& tiling_;
  const BufferLayout& layout_;
  const KernelArguments& arguments_;
  uint32_t core_;
  InboundRing& inbox_ring_;
  OutboundRing& outbox_ring_;
};

}  // namespace fourstroke::ascend::kernel
