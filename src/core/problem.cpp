#include "core/problem.h"

#include <cmath>

#include "core/sequences.h"
#include "core/tables.h"

namespace fourstroke {
namespace {

constexpr const char* kLayoutHint = "; pass layout bshd for [batch, tokens, heads, width], or bhsd if heads come first";

void read_heads(Problem& problem, const Input& q, const Input& k, const Input& v) {
  const auto shapes = [&] {
    return concat(" (q ", problem.q_shape, ", k ", problem.k_shape, ", v ", problem.v_shape, " in layout ",
                  name_of(problem.layout), problem.layout == Layout::thd ? "" : kLayoutHint, ")");
  };
  check_head_dim("q", q.width);
  check_head_dim("v", v.width);
  if (k.width != q.width) fail("k has head width ", k.width, "; expected that of q, ", q.width, shapes());
  if (v.batches != k.batches || v.tokens != k.tokens || v.heads != k.heads) {
    fail("v differs from k on an axis other than the last", shapes());
  }
  if (k.heads < 1 || q.heads < 1 || q.heads % k.heads != 0) {
    fail("q has ", q.heads, " heads; expected a positive multiple of the ", k.heads, " heads of k", shapes());
  }
  if (!problem.block_table && k.batches != q.batches) {
    fail("k has batch size ", k.batches, "; expected that of q, ", q.batches, shapes());
  }
  problem.heads = q.heads;
  problem.kv_heads = k.heads;
  problem.group = q.heads / k.heads;
  problem.head_dim = q.width;
  problem.v_head_dim = v.width;
  problem.q_tokens = q.tokens;
  problem.heads_interleaved = k.tokens == 1 || std::abs(k.head_stride) < std::abs(k.token_stride);
  problem.v_is_view_of_k = k.data != nullptr && is_view_of(v, k);
  for (const Input* tensor : {&k, &v}) {
    if (tensor->encoding.column_scales && tensor->batches > 1 && tensor->scales.batch_stride != 0)
      problem.column_scales_by_batch = true;
  }
}

void read_rope_dim(Problem& problem, const Options& options) {
  if (options.q_rope.has_value() != options.k_rope.has_value())
    fail("only one of q_rope and k_rope is given; expected both or neither");
  if (!options.q_rope) return;
  problem.rope_dim = heads_view("q_rope", *options.q_rope, problem.layout, problem.device).width;
  check_head_dim("q_rope", problem.rope_dim);
  check_head_dim("q with q_rope", problem.head_dim + problem.rope_dim);
}

int64_t window_side(const char* side, std::optional<int64_t> keys) {
  if (keys && *keys < 0) fail("window has ", side, " side ", *keys, "; expected 0 or more, or none for an open side");
  return std::min(keys.value_or(kOpen), kOpen);
}

void read_position_rules(Problem& problem, const Options& options) {
  problem.causal = options.causal;
  problem.window_left = window_side("left", options.window.left);
  problem.window_right = window_side("right", options.window.right);
  if (options.keep_first < 0) fail("keep_first is ", options.keep_first, "; expected 0 or more");
  problem.keep_first = problem.windowed() ? std::min(options.keep_first, kOpen) : 0;
  if (options.chunk && *options.chunk < 1) fail("chunk is ", *options.chunk, "; expected 1 or more");
  problem.chunk = std::min(options.chunk.value_or(0), kOpen);
}

void read_score_rules(Problem& problem, const Options& options) {
  using Limits = std::numeric_limits<float>;
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.head_dim + problem.rope_dim)));
  if (!(std::abs(problem.scale) <= Limits::max())) fail("scale is ", problem.scale, "; expected a finite float32");
  problem.softcap = options.softcap.value_or(0);
  if (options.softcap && !(problem.softcap >= Limits::min() && problem.softcap <= Limits::max())) {
    fail("softcap is ", problem.softcap, "; expected a positive, finite float32, or none");
  }
  if (!(options.dropout_p >= 0 && options.dropout_p <= 1))
    fail("dropout_p is ", options.dropout_p, "; expected 0 to 1");
  problem.dropout = {options.dropout_p};
}

void read_table_forms(Problem& problem, const Options& options) {
  if (options.block_mask.has_value() != options.block_size.has_value()) {
    fail("only one of block_mask and block_size is given; expected both or neither");
  }
  if (options.block_size) {
    problem.block_size = *options.block_size;
    check_between("the row count of block_size", problem.block_size.rows, 1, kMaxLength);
    check_between("the key count of block_size", problem.block_size.keys, 1, kMaxLength);
  }
  if (const auto& indices = options.indices) {
    check_addressable("indices", *indices);
    problem.indices_per_query = indices->shape[std::max(indices->rank - 1, 0)];
  }
  const Tables tables = view_tables(problem, arguments_of(options, problem.device));
  const auto take_form = [](const char* /*name*/, TableForm& form, const Table& table) { form = table.form(); };
  for_each_table(take_form, problem, tables);
  for_each_length(take_form, problem.lengths, tables.lengths);
}

DType result_type(DType q_dtype, const Options& options, std::optional<DType> out) {
  if (options.out_format && options.out_dtype) fail("out_dtype and out_format are both given; expected at most one");
  const DType dtype = options.out_format ? q_dtype : options.out_dtype.value_or(out.value_or(q_dtype));
  check_float(options.out_dtype ? "out_dtype" : "out", Tensor(nullptr, dtype, {}));
  return dtype;
}

}  // namespace

Problem make_problem(const Operand& q, const Operand& k, const Operand& v, const Options& options,
                     std::optional<DType> out) {
  if (q.device < kHost) fail("q has device ", q.device, "; expected kHost or the index of a device");
  const Device device = q.location();
  const Input queries = input_view("q", q, options.layout, device);
  const Input keys = input_view("k", k, kv_layout(options), device);
  const Input values = input_view("v", v, kv_layout(options), device);
  check_role("q", q, Role::q);
  check_role("k", k, Role::k);
  check_role("v", v, Role::v);
  return make_problem(queries, keys, values, value_type(q), options, out, {}, device);
}

Problem make_problem(const Input& q, const Input& k, const Input& v, DType dtype, const Options& options,
                     std::optional<DType> out, std::optional<PageRows> rows, Device device) {
  Problem problem;
  problem.device = device;
  problem.layout = options.layout;
  problem.dtype = dtype;
  problem.precision = options.precision;
  problem.q_encoding = q.encoding;
  problem.k_encoding = k.encoding;
  problem.v_encoding = v.encoding;
  problem.out_format = options.out_format;
  problem.q_shape = heads_shape(options.layout, q);
  problem.k_shape = heads_shape(kv_layout(options), k);
  problem.v_shape = heads_shape(kv_layout(options), v);
  problem.block_table.present = options.block_table.has_value();
  read_heads(problem, q, k, v);
  read_rope_dim(problem, options);
  read_sequences(problem, q, k, options);
  if (rows) {
    problem.kv_capacity = rows->longest;
    for (int64_t n = 0; n < problem.batch(); ++n) problem.sequences[n].first_page = rows->first_pages[n];
  }
  read_position_rules(problem, options);
  read_score_rules(problem, options);
  read_table_forms(problem, options);
  problem.out_dtype = result_type(dtype, options, out);
  problem.features = features_of(problem, options);
  return problem;
}

}  // namespace fourstroke
