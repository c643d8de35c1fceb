#include "cuda/arguments.h"

#include <cmath>

#include "core/visibility.h"

namespace fourstroke::cuda {
namespace {

Array array_of(const char* name, const std::byte* data, DType dtype, const std::array<int64_t, kMaxRank>& strides) {
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    fail(name, " is at address ", data, "; on CUDA, expected a multiple of its element's ", size_of(dtype), " bytes");
  }
  return {const_cast<std::byte*>(data), {strides[0], strides[1], strides[2], strides[3]}, dtype};
}

template <class Byte>
Array array_of(const char* name, const BasicTable<Byte>& table) {
  return array_of(name, table.data, table.dtype, table.strides);
}

Array array_of(const char* name, const Heads& view) {
  return array_of(name, view.data, view.dtype,
                  {view.batch_stride, view.token_stride, view.head_stride, view.dim_stride});
}

PlainRows plain_rows_of(const char* name, const Heads& view) {
  const int64_t all_offsets =
      reinterpret_cast<std::intptr_t>(view.data) | view.batch_stride | view.token_stride | view.head_stride;
  const bool vectorized = view.rows_are_dense() && view.width % 8 == 0 && all_offsets % (8 * size_of(view.dtype)) == 0;
  return {array_of(name, view), static_cast<int>(view.width), vectorized};
}

Rows rows_of(const char* name, const Input& view) {
  return {plain_rows_of(name, view), array_of("scales", view.scales)};
}

/// Kernels count in 32 bits.
int limited(const char* what, int64_t count, int64_t most = int64_t{1} << 30) {
  if (count > most) fail("the call has ", count, " ", what, "; on CUDA, the limit is ", most);
  return static_cast<int>(count);
}

PoolSide side_of(const PoolWrite& write) {
  const Encoding& encoding = write.pool.encoding;
  const Format format = encoding.format.value_or(Format::int8);
  if (format != Format::int8 && format != Format::fp8_e4m3) {
    fail(write.name, " is ", name_of(format), "; on CUDA, expected floats, int8 or fp8_e4m3");
  }
  if (encoding.asymmetric) fail(write.name, " has zero_points; on CUDA, expected none");
  if (encoding.column_scales) fail(write.name, " has a scale for each channel; on CUDA, expected one for a whole row");
  return {plain_rows_of("k or v", write.tokens), rows_of(write.name, readable(write.pool)),
          limited("heads", write.pool.heads, 1 << 20), write.fits_scales};
}

void set_lengths(const Problem& problem, const Tables& tables, Params& params) {
  const Lengths<Table>& lengths = tables.lengths;
  params.cu_seqlens_q = array_of("cu_seqlens_q", lengths.cu_seqlens_q);
  params.cu_seqlens_k = array_of("cu_seqlens_k", lengths.cu_seqlens_k);
  params.kv_lens = array_of("kv_lens", lengths.kv_lens);
  params.kv_starts = array_of("kv_starts", lengths.kv_starts);
  params.q_offsets = array_of("q_offset", lengths.q_offset);
  params.has_q_offset = problem.q_offset.has_value();
  params.q_offset = problem.q_offset.value_or(0);
  params.max_q_len = static_cast<int>(problem.max_q_len);
  params.kv_capacity = problem.block_table && problem.pool_pages == 0 ? 0 : static_cast<int>(problem.kv_capacity);
  if (!problem.block_table) return;
  params.block_table = array_of("block_table", tables.block_table);
  params.page_size = divisor_of(problem.page_size);
  params.pool_pages = static_cast<int>(problem.pool_pages);
}

void set_score_rules(const Problem& problem, const Tables& tables, Params& params) {
  params.position_rule = position_rule(problem);
  params.scale = static_cast<float>(problem.scale);
  params.softcap = static_cast<float>(problem.softcap);
  // The exponential multiplies by the scale and by log2(e). That product must be a positive, normal float.
  const bool ordinary_scale = problem.scale > 1e-30 && problem.scale < 1e30;
  params.plain_scores = ordinary_scale && problem.softcap == 0 && !problem.mask && !problem.alibi_slopes;
  params.deferred_scale = params.plain_scores ? params.scale : 1;
  if (problem.max_q_len > 0) params.mask = array_of("mask", tables.mask);
  params.alibi_slopes = array_of("alibi_slopes", tables.alibi_slopes);
  params.sinks = array_of("sinks", tables.sinks);
}

}  // namespace

Divisor divisor_of(int64_t value) {
  const int shift = 31 + static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
  return {static_cast<int>(value), static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)), shift};
}

Params make_params(const Problem& problem, const Plan& plan, const Operands& operands) {
  if (plan.entry->kernel == Kernel::latent && !is_view_of(operands.v, operands.k)) {
    fail("v is an array of its own; expected a view of k's first columns, as when the plan was made");
  }
  Params params;
  params.schedule = plan.schedule;
  params.q = rows_of("q", operands.q);
  params.kv[0] = rows_of("k", operands.k);
  params.kv[1] = rows_of("v", operands.v);
  params.out = rows_of("out", readable(operands.out));
  params.lse = array_of("lse", operands.lse);
  params.batch = static_cast<int>(problem.batch());
  params.heads = static_cast<int>(problem.heads);
  params.group = static_cast<int>(problem.group);
  params.q_tokens = static_cast<int>(problem.q_tokens);
  params.kv_tokens = static_cast<int>(operands.k.tokens);
  params.heads_per_task = divisor_of(plan.schedule.heads_per_task);
  params.plain_tiles =
      !problem.block_table && !problem.quantized() && params.kv[0].vectorized && params.kv[1].vectorized;
  set_lengths(problem, operands.tables, params);
  set_score_rules(problem, operands.tables, params);
  return params;
}

MergeParams make_merge_params(const Parts& parts) {
  MergeParams params;
  params.parts = limited("parts", std::ssize(parts.outs), kMostParts);
  for (int part = 0; part < params.parts; ++part) {
    params.outs[part] = plain_rows_of("one of outs", parts.outs[part]);
    params.lses[part] = array_of("one of lses", parts.lses[part]);
  }
  params.out = plain_rows_of("out", std::bit_cast<Heads>(parts.out));
  params.lse = array_of("lse", parts.lse);
  params.tokens = static_cast<int>(parts.out.tokens);
  params.heads = static_cast<int>(parts.out.heads);
  params.rows = limited("rows", parts.out.batches * parts.out.tokens * parts.out.heads);
  return params;
}

WriteParams make_write_params(std::span<const PoolWrite> writes, const Table& slots, const Chip& chip) {
  WriteParams params;
  std::transform(writes.begin(), writes.end(), params.sides, side_of);
  const Output& pool = writes[0].pool;
  params.slots = array_of("slots", slots);
  params.tokens = limited("tokens", writes[0].tokens.tokens);
  params.capacity = limited("slots in a pool", pool.batches * pool.tokens, kMaxLength);
  params.page_size = divisor_of(std::max<int64_t>(pool.tokens, 1));
  // As many warps as the chip holds at once. Few tokens get four owners each, so that they seldom share one.
  constexpr int kWarpsInSm = 64;
  if (const int heads = params.sides[0].heads + params.sides[1].heads; heads > 0) {
    params.owners = static_cast<int>(std::min(ceil_div(chip.sms * kWarpsInSm, heads), int64_t{4} * params.tokens));
  }
  return params;
}

}  // namespace fourstroke::cuda
