#include "core/operands.h"

namespace fourstroke {
namespace {

Heads input_view(const char* name, const Tensor& tensor, Layout layout, const Shape& shape, DType dtype) {
  check_dtype(name, tensor, dtype);
  check_shape(name, tensor, shape);
  check_has_data(name, tensor);
  return heads_view(name, tensor, layout);
}

/// Only the pages that hold valid keys: engines leave anything in the rest of a table.
void check_page_ids(const Problem& problem) {
  for (int64_t sequence = 0; sequence < problem.batch(); ++sequence) {
    const Range keys = problem.sequences[sequence].valid_keys;
    if (keys.empty()) continue;
    const int64_t end = ceil_div(keys.end, problem.page_size);
    for (int64_t page = keys.begin / problem.page_size; page < end; ++page) {
      const int64_t id = problem.block_table.index(sequence, page);
      if (id < 0 || id >= problem.pool_pages) {
        fail("block_table[", sequence, ", ", page, "] is ", id, "; the pool has pages 0 to ", problem.pool_pages - 1);
      }
    }
  }
}

void check_indices(const Problem& problem) {
  for (int64_t index = 0; index < problem.batch(); ++index) {
    const Sequence& sequence = problem.sequences[index];
    for (int64_t query = 0; query < sequence.q_len; ++query) {
      for (int64_t n = 0; n < problem.indices_per_query; ++n) {
        const int64_t key = problem.indices.index(index, sequence.q_begin + query, n);
        if (key >= problem.kv_capacity) {
          fail("indices holds ", key, " for query ", query, " of sequence ", index, "; expected a key below ",
               problem.kv_capacity, ", or a negative value for none");
        }
      }
    }
  }
}

}  // namespace

Operands bind(const Problem& problem, const Tensor& q, const Tensor& k, const Tensor& v, const Outputs& outputs) {
  check_dtype("out", outputs.out, problem.dtype);
  Operands operands{.q = input_view("q", q, problem.layout, problem.q_shape, problem.dtype),
                    .k = input_view("k", k, problem.kv_layout(), problem.k_shape, problem.dtype),
                    .v = input_view("v", v, problem.kv_layout(), problem.v_shape, problem.dtype),
                    .out = output_view("out", outputs.out, problem.layout, problem.out_shape()),
                    .lse = {}};
  const auto check_apart_from_inputs = [&](const char* name, const Tensor& written) {
    check_apart(name, written, "q", q);
    check_apart(name, written, "k", k);
    check_apart(name, written, "v", v);
  };
  check_apart_from_inputs("out", outputs.out);
  if (const auto& lse = outputs.lse) {
    operands.lse = writable(lse_view("lse", *lse, problem.layout, problem.lse_shape()));
    check_writable("lse", *lse);
    check_apart_from_inputs("lse", *lse);
    check_apart("lse", *lse, "out", outputs.out);
  }
  if (problem.block_table) check_page_ids(problem);
  if (problem.indices) check_indices(problem);
  return operands;
}

void clear_unowned_rows(const Problem& problem, const Operands& operands) {
  if (problem.layout != Layout::thd) return;
  Range owned;
  if (!problem.sequences.empty()) {
    owned = {problem.sequences.front().q_begin, problem.sequences.back().q_begin + problem.sequences.back().q_len};
  }
  const MutableHeads& out = operands.out;
  for (const Range tokens : {Range{0, owned.begin}, Range{owned.end, problem.q_tokens}}) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t head = 0; head < problem.heads; ++head) {
        for (int64_t d = 0; d < out.width; ++d) write_float(out.row(0, token, head) + d * out.dim_stride, out.dtype, 0);
        if (operands.lse) write(operands.lse.at(0, head, token), -kInfinity);
      }
    }
  }
}

}  // namespace fourstroke
