// The twin of src/cuda/ptx/tma.h, after the PTX ISA's sections on tensors and cp.async.bulk.tensor, and the limits that
// cuda.h states for cuTensorMapEncodeTiled.
#pragma once

#include <algorithm>
#include <cstring>

#include "cuda/hopper/tensor_view.h"
#include "cuda/ptx/mbarrier.h"
#include "emulator/swizzle.h"

namespace fourstroke::cuda::ptx {

using TensorMap = hopper::TensorView;

inline TensorMap tensor_map_encode_tiled(const hopper::TensorView& view) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw emulator::Fault(std::string("a tensor map needs ") + rule);
  };
  require(view.data != nullptr && reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0, "an address aligned to 16");
  for (const auto extent : view.extents) require(extent >= 1 && extent <= 1ULL << 32, "extents of 1 to 2^32");
  for (const auto stride : view.strides)
    require(stride > 0 && stride % 16 == 0 && stride < 1ULL << 40, "strides of 0 < 16 n < 2^40");
  for (const auto side : view.box) require(side >= 1 && side <= 256, "a box with sides of 1 to 256");
  require(view.box[0] == 64 || view.box[0] == 32, "rows of 128 or 64 bytes, here: the twin knows no others");
  return view;
}

inline std::uint32_t box_rows(const TensorMap& map) { return map.box[1] * map.box[2] * map.box[3] * map.box[4]; }

/// Rows of the box follow each other, the second axis fastest. `to` is where the address `first` lies on the host.
inline void copy_box(std::byte* to, std::uint32_t first, const TensorMap& map, hopper::Corner at) {
  const std::int64_t corner[] = {at.column, at.head, at.token, at.origin, at.batch};
  const std::uint32_t row_bytes = 2 * map.box[0];
  const auto inside = [&](int axis, std::int64_t index) {
    return static_cast<std::uint64_t>(index) < map.extents[axis];
  };
  for (std::uint32_t row = 0; row < box_rows(map); ++row) {
    std::uint64_t offset = 0;
    bool row_inside = true;
    for (std::uint32_t axis = 1, rest = row; axis < 5; rest /= map.box[axis++]) {
      const std::int64_t index = corner[axis] + rest % map.box[axis];
      row_inside = row_inside && inside(axis, index);
      offset += index * map.strides[axis - 1];
    }
    std::uint16_t elements[64] = {};
    const std::int64_t begin = std::max<std::int64_t>(corner[0], 0);
    const std::int64_t end = std::min<std::int64_t>(corner[0] + map.box[0], map.extents[0]);
    if (row_inside && begin < end) {
      const std::byte* from = static_cast<const std::byte*>(map.data) + offset + 2 * begin;
      std::memcpy(elements + (begin - corner[0]), emulator::global(from, 2 * (end - begin), 16), 2 * (end - begin));
    }
    for (std::uint32_t vector = 0; vector < row_bytes / 16; ++vector) {
      std::memcpy(to + (emulator::swizzled(first + row_bytes * row + 16 * vector, row_bytes) - first),
                  elements + 8 * vector, 16);
    }
  }
}

inline void cp_async_bulk_tensor(std::uint32_t to, const TensorMap& map, hopper::Corner at, std::uint32_t barrier) {
  if (emulator::state<UnpublishedBarriers>().any) emulator::fault("no proxy fence has followed mbarrier.init");
  const std::uint32_t bytes = 2 * map.box[0] * box_rows(map);
  emulator::claim(to, bytes, 128);
  emulator::defer([=, &map] {
    copy_box(emulator::release(to, bytes), to, map, at);
    Mbarrier::at(barrier).count(0, -static_cast<int>(bytes));
  });
}

inline void cp_async_bulk_prefetch_tensor(const TensorMap& /*map*/, hopper::Corner /*at*/) {}

}  // namespace fourstroke::cuda::ptx
