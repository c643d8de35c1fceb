#include "ascend/host/arguments.h"

namespace fourstroke::ascend {
namespace {

ElementType element_type(const char* name, DType dtype) {
  if (dtype == DType::float64) fail<TypeError>(name, " is float64; on an NPU, expected float32, float16 or bfloat16");
  if (size_of(dtype) == 1) return ElementType::bytes;
  if (size_of(dtype) == 2) return dtype == DType::float16 ? ElementType::float16 : ElementType::bfloat16;
  return dtype == DType::float32 ? ElementType::float32
         : dtype == DType::int32 ? ElementType::int32
                                 : ElementType::int64;
}

/// The strides are in bytes: of the batch, the head, the token and the column.
Array array_of(const char* name, const std::byte* data, DType dtype, std::array<int64_t, 4> strides) {
  if (data == nullptr) return {};
  const auto address = reinterpret_cast<uintptr_t>(data);
  const int64_t size = size_of(dtype);
  if (address % size != 0)
    fail(name, " is at address ", data, "; on an NPU, expected a multiple of its element's ", size, " bytes");
  const auto elements = [&](int64_t stride) {
    if (stride < 0) fail(name, " has a negative stride; on an NPU, expected none");
    return static_cast<uint64_t>(stride / size);
  };
  return {address,
          element_type(name, dtype),
          elements(strides[0]),
          elements(strides[1]),
          elements(strides[2]),
          elements(strides[3])};
}

template <class Byte>
Array array_of(const char* name, const BasicHeads<Byte>& view) {
  const auto along = [](int64_t extent, int64_t stride) { return extent > 1 ? stride : 0; };
  return array_of(name, view.data, view.dtype,
                  {along(view.batches, view.batch_stride), along(view.heads, view.head_stride),
                   along(view.tokens, view.token_stride), along(view.width, view.dim_stride)});
}

/// A copy moves a row as one run of bytes.
Array with_dense_rows(const char* name, const Array& array, int64_t width) {
  if (array.address != 0 && width > 1 && array.column != 1) {
    fail("the last axis of ", name, " has a stride of ", array.column, "; on an NPU, expected 1: make it contiguous");
  }
  return array;
}

template <class Byte>
Array rows_of(const char* name, const BasicHeads<Byte>& view) {
  return with_dense_rows(name, array_of(name, view), view.width);
}

Array rope_of(const char* name, const Problem& problem, const Table& rope) {
  const auto [batch, token, head, column] = rope.strides;
  return with_dense_rows(name, array_of(name, rope.data, rope.dtype, {batch, head, token, column}), problem.rope_dim);
}

Array scales_of(const char* name, const Problem& problem, const Input& tensor, bool by_rows) {
  if (tensor.encoding.format == Format::mxfp8)
    return by_rows ? rows_of(name, tensor.scales) : array_of(name, tensor.scales);
  const Array scales = array_of(name, tensor.scales);
  if (tensor.encoding.column_scales && (scales.token != 0 || (problem.block_table && scales.batch != 0))) {
    fail(name, " differ by channel, and by token or page too; the Ascend kernel takes one or the other");
  }
  return scales;
}

Array table_of(const char* name, const Table& table) { return array_of(name, table.data, table.dtype, table.strides); }

}  // namespace

KernelArguments kernel_arguments(const Problem& problem, const TilingData& tiling, const Operands& operands,
                                 void* workspace) {
  if (tiling.latent && !is_view_of(operands.v, operands.k)) {
    fail("v is a tensor of its own; expected a view of k, as when the plan was made");
  }
  const Tables& tables = operands.tables;
  const Table &pages = tables.block_table, &sinks = tables.sinks;
  return {.q = rows_of("q", operands.q),
          .k = rows_of("k", operands.k),
          .v = rows_of("v", operands.v),
          .q_rope = rope_of("q_rope", problem, tables.q_rope),
          .k_rope = rope_of("k_rope", problem, tables.k_rope),
          .q_scales = scales_of("the scales of q", problem, operands.q, true),
          .k_scales = scales_of("the scales of k", problem, operands.k, true),
          .v_scales = scales_of("the scales of v", problem, operands.v, false),
          .mask = with_dense_rows("mask", table_of("mask", tables.mask), problem.kv_capacity),
          .block_mask = table_of("block_mask", tables.block_mask),
          .sinks = array_of("sinks", sinks.data, sinks.dtype, {0, sinks.strides[0], 0, 0}),
          .block_table = array_of("block_table", pages.data, pages.dtype, {pages.strides[0], 0, 0, pages.strides[1]}),
          .cu_seqlens_q = table_of("cu_seqlens_q", tables.lengths.cu_seqlens_q),
          .cu_seqlens_k = table_of("cu_seqlens_k", tables.lengths.cu_seqlens_k),
          .kv_lens = table_of("kv_lens", tables.lengths.kv_lens),
          .kv_starts = table_of("kv_starts", tables.lengths.kv_starts),
          .q_offset = table_of("q_offset", tables.lengths.q_offset),
          .out = rows_of("out", operands.out),
          .out_scales = scales_of("the scales of out", problem, readable(operands.out), true),
          .lse = array_of("lse", operands.lse.data, operands.lse.dtype, operands.lse.strides),
          .workspace = reinterpret_cast<uintptr_t>(workspace)};
}

}  // namespace fourstroke::ascend
