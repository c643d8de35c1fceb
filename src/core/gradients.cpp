#include "core/gradients.h"

namespace fourstroke {
namespace {

Heads values_view(const char* name, const Tensor& tensor, const Problem& problem, const Shape& shape, DType dtype) {
  check_dtype(name, tensor, dtype);
  exact_view(name, tensor, shape);
  return heads_view(name, tensor, problem.layout);
}

MutableHeads gradient_view(const char* name, const MutableTensor& tensor, const Problem& problem, const Input& input) {
  check_dtype(name, tensor, input.dtype);
  return output_view(name, tensor, problem.layout, heads_shape(problem.layout, input));
}

void check_differentiable(const char* name, const std::optional<Tensor>& option) {
  if (!option || !is_float(option->dtype)) fail(name, " is asked for, but the options hold no such tensor of floats");
}

void check_gradients_apart(const Tensor& q, const Tensor& k, const Tensor& v, const ForwardResults& forward,
                           const Gradients& gradients, const Arguments& arguments) {
  using Named = std::pair<const char*, std::optional<Tensor>>;
  const Named arrays[] = {{"dq", gradients.q},
                          {"dk", gradients.k},
                          {"dv", gradients.v},
                          {"d_mask", gradients.mask},
                          {"d_sinks", gradients.sinks},
                          {"q", q},
                          {"k", k},
                          {"v", v},
                          {"out", forward.out},
                          {"d_out", forward.d_out},
                          {"lse", forward.lse},
                          {"d_lse", forward.d_lse}};
  constexpr std::size_t kWritten = 5;
  for (std::size_t n = 0; n < kWritten; ++n) {
    const Named& written = arrays[n];
    if (!written.second) continue;
    const auto check = [&](const char* name, const Tensor& other) {
      check_apart(written.first, *written.second, name, other);
    };
    for_each_argument(arguments, check);
    for (std::size_t other = 0; other < std::size(arrays); ++other) {
      if ((other < n || other >= kWritten) && arrays[other].second) check(arrays[other].first, *arrays[other].second);
    }
  }
}

void check_option_gradient(const char* name, const Tensor& gradient, const std::optional<Tensor>& option) {
  check_differentiable(name, option);
  check_dtype(name, gradient, DType::float32);
  check_shape(name, gradient, Shape(option.value_or(Tensor())));
  check_writable(name, gradient);
}

void clear_rows(const MutableHeads& tensor, int64_t batch, Range tokens) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      std::byte* row = tensor.row(batch, token, head);
      for (int64_t d = 0; d < tensor.width; ++d) write_float(row + d * tensor.dim_stride, tensor.dtype, 0);
    }
  }
}

void clear(const MutableTensor& tensor, std::byte* first, int axis) {
  if (axis == tensor.rank) return write(first, 0.0F);
  for (int64_t n = 0; n < tensor.shape[axis]; ++n) clear(tensor, first + n * tensor.strides[axis] * 4, axis + 1);
}

}  // namespace

BackwardOperands bind_backward(const Problem& problem, const Tensor& q, const Tensor& k, const Tensor& v,
                               const ForwardResults& forward, const Gradients& gradients, const Arguments& arguments) {
  BackwardOperands operands;
  Operands& inputs = operands.inputs;
  inputs.q = values_view("q", q, problem, problem.q_shape, problem.q_encoding.dtype);
  inputs.k = values_view("k", k, problem, problem.k_shape, problem.k_encoding.dtype);
  inputs.v = values_view("v", v, problem, problem.v_shape, problem.v_encoding.dtype);
  inputs.tables = bind_tables(problem, arguments);
  operands.out = values_view("out", forward.out, problem, problem.out_shape(), problem.out_dtype);
  operands.d_out = values_view("d_out", forward.d_out, problem, problem.out_shape(), problem.out_dtype);
  operands.lse = lse_view("lse", forward.lse, problem.layout, problem.lse_shape());
  operands.dq = gradient_view("dq", gradients.q, problem, inputs.q);
  operands.dk = gradient_view("dk", gradients.k, problem, inputs.k);
  operands.dv = gradient_view("dv", gradients.v, problem, inputs.v);
  if (forward.d_lse) operands.d_lse = lse_view("d_lse", *forward.d_lse, problem.layout, problem.lse_shape());
  if (const auto& d_mask = gradients.mask) {
    check_option_gradient("d_mask", *d_mask, arguments.mask);
    operands.d_mask = writable(broadcast_view("d_mask", *d_mask, problem.scores_shape(), "[B, Hq, Sq, Sk]"));
  }
  if (const auto& d_sinks = gradients.sinks) {
    check_option_gradient("d_sinks", *d_sinks, arguments.sinks);
    operands.d_sinks = writable(exact_view("d_sinks", *d_sinks, {problem.heads}));
  }
  check_gradients_apart(q, k, v, forward, gradients, arguments);
  operands.sums = {gradients.mask, gradients.sinks};
  return operands;
}

TableForm mask_gradient_form(const Problem& problem, const std::optional<Tensor>& mask) {
  check_differentiable("d_mask", mask);
  const Tensor gradient = placeholder(Shape(mask.value_or(Tensor())), DType::float32);
  return broadcast_view("d_mask", gradient, problem.scores_shape(), "[B, Hq, Sq, Sk]").form();
}

void clear_gradients(const Problem& problem, const BackwardOperands& operands) {
  for (const auto& sums : operands.sums) {
    if (sums) clear(*sums, static_cast<std::byte*>(sums->data), 0);
  }
  const auto clear_keys = [&](int64_t batch, Range tokens) {
    clear_rows(operands.dk, batch, tokens);
    clear_rows(operands.dv, batch, tokens);
  };
  const bool packed = problem.layout == Layout::thd;
  int64_t done = 0;
  for (int64_t index = 0; index < problem.batch(); ++index) {
    const Range keys = problem.sequences[index].valid_keys.shifted(problem.sequences[index].kv_begin);
    clear_keys(index, {done, keys.begin});
    if (packed) {
      done = keys.end;
    } else {
      clear_keys(index, {keys.end, operands.dk.tokens});
    }
  }
  if (!packed) return;
  clear_keys(0, {done, operands.dk.tokens});
  clear_rows(operands.dq, 0, {0, problem.owned_tokens.begin});
  clear_rows(operands.dq, 0, {problem.owned_tokens.end, problem.q_tokens});
}

}  // namespace fourstroke
