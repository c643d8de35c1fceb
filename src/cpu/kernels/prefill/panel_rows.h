// Takes a panel's rows from the caller's memory into the lanes, and back. Plain dense rows are transposed on their way,
// with no stop in a buffer.
#pragma once

#include <array>

#include "cpu/kernels/formats/dequantize.h"
#include "cpu/kernels/prefill/microkernel.h"
#include "cpu/kernels/results.h"

FOURSTROKE_ISA_BEGIN

/// The last of a task's panels may have fewer than kPanelRows.
FOURSTROKE_INLINE Range rows_of_panel(const Task& task, int64_t panel) {
  return intersect(Range{0, kPanelRows}.shifted(task.planned.rows.begin + panel * kPanelRows), task.planned.rows);
}

/// The row in each lane. If there are too few rows, the spare lanes repeat the last.
using PanelRows = std::array<Row, kPanelRows>;

inline PanelRows rows_in_lanes(const Task& task, Range rows) {
  const Range heads{task.planned.kv_heads.begin * task.problem.group, task.planned.kv_heads.end * task.problem.group};
  PanelRows lanes;
  Row row = task.row(task.planned.kv_heads.begin, rows.begin);
  for (int64_t lane = 0; lane < kPanelRows; ++lane) {
    lanes[lane] = row;
    if (lane + 1 < rows.size() && ++row.head == heads.end) row = {row.query + 1, heads.begin};
  }
  return lanes;
}

// In both directions, a width that is no multiple of kLanes is handled by moving the last vector back until it ends
// with the row. It then repeats some columns of the vector before it.

template <DType Type>
void gather_panel(const std::byte* const* rows, int64_t width, float factor, float* panel) {
  for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
    for (int64_t next = 0; next < width; next += kLanes) {
      const int64_t d = std::min(next, width - kLanes);
      Vec columns[kLanes];
      FOURSTROKE_UNROLL
      for (int n = 0; n < kLanes; ++n) columns[n] = load_as<Type>(rows[lane + n] + d * size_of(Type)) * factor;
      transpose(columns);
      FOURSTROKE_UNROLL
      for (int n = 0; n < kLanes; ++n) store(panel + (d + n) * kPanelRows + lane, columns[n]);
    }
  }
}

template <DType Type>
void scatter_panel(const float* panel, int64_t width, const float* factors, std::byte* const* rows) {
  for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
    const Vec factor = load(factors + lane);
    for (int64_t next = 0; next < width; next += kLanes) {
      const int64_t d = std::min(next, width - kLanes);
      Vec vectors[kLanes];
      FOURSTROKE_UNROLL
      for (int n = 0; n < kLanes; ++n) vectors[n] = scaled(load(panel + (d + n) * kPanelRows + lane), factor);
      transpose(vectors);
      FOURSTROKE_UNROLL
      for (int n = 0; n < kLanes; ++n) store_as<Type>(rows[lane + n] + d * size_of(Type), vectors[n]);
    }
  }
}

template <class Byte>
bool has_plain_vectors(const BasicEncoded<Byte>& tensor) {
  return !tensor.encoding.format && tensor.rows_are_dense() && tensor.width >= kLanes;
}

/// panel = factor * the rows of `tensor`, transposed.
inline void read_panel(const Task& task, const Input& tensor, const PanelRows& rows, float factor, float* panel) {
  const bool direct = has_plain_vectors(tensor);
  const std::byte* from[kPanelRows];
  for (int64_t lane = 0; lane < kPanelRows; ++lane) {
    float* staged = task.buffer(&ScratchLayout::staged_rows) + lane * padded_stride(tensor.width);
    const Slot slot = task.slot(rows[lane]);
    if (!direct) dequantize_row(tensor, slot, rows[lane].head, staged);
    from[lane] = direct ? tensor.row(slot, rows[lane].head) : reinterpret_cast<const std::byte*>(staged);
  }
  const int64_t width = std::max<int64_t>(tensor.width, kLanes);
  if (direct && tensor.dtype == DType::bfloat16) return gather_panel<DType::bfloat16>(from, width, factor, panel);
  if (direct && tensor.dtype == DType::float16) return gather_panel<DType::float16>(from, width, factor, panel);
  gather_panel<DType::float32>(from, width, factor, panel);
}

/// The rows of `tensor` = the panel, transposed, each times its factor. Only the first `count` lanes are written.
inline void write_panel(const Task& task, const float* panel, const float* factors, const PanelRows& rows,
                        int64_t count, const Output& tensor) {
  const bool direct = has_plain_vectors(tensor);
  float* staged = task.buffer(&ScratchLayout::staged_rows);
  const int64_t stride = padded_stride(tensor.width);
  std::byte* to[kPanelRows];
  for (int64_t lane = 0; lane < kPanelRows; ++lane) {
    to[lane] = direct && lane < count ? tensor.row(task.slot(rows[lane]), rows[lane].head)
                                      : reinterpret_cast<std::byte*>(staged + lane * stride);
  }
  const int64_t width = std::max<int64_t>(tensor.width, kLanes);
  if (direct && tensor.dtype == DType::bfloat16) return scatter_panel<DType::bfloat16>(panel, width, factors, to);
  if (direct && tensor.dtype == DType::float16) return scatter_panel<DType::float16>(panel, width, factors, to);
  scatter_panel<DType::float32>(panel, width, factors, to);
  for (int64_t lane = 0; lane < count && !direct; ++lane) {
    write_row(staged + lane * stride, 1, tensor, task.slot(rows[lane]), rows[lane].head);
  }
}

FOURSTROKE_ISA_END
