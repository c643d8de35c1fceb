#include "results.h"

#include <bit>

#include "options.h"

namespace fourstroke::python {

Results::Results(Arrays& arrays, nb::handle q, nb::handle out, const Outputs& described,
                 const std::optional<Quantized>& codes, bool with_lse)
    : like_(framework_of(q)), given_(!out.is_none()), out_(nb::borrow(out)) {
  if (with_lse && described.lse) std::tie(lse_, outputs_.lse) = arrays.create(like_, *described.lse);
  if (!given_ && !codes) {
    std::tie(out_, outputs_.out) = arrays.create(like_, described.out);
    return;
  }
  if (!given_ && codes) out_ = python::to_python(*codes, [&](const Tensor& form) { return new_array(like_, form); });
  const Operand written = arrays.operand("out", out_, true);
  const std::optional<Quantized>& own = written.quantized;
  if (own.has_value() != codes.has_value() ||
      (own && codes &&
       (own->format != codes->format || own->zero_points || own->role == Role::v || own->layout != codes->layout))) {
    fail<TypeError>(
        "out does not match out_format; expected an fs.Quantized of that format for role 'q' with it, and an array "
        "without");
  }
  if (own && codes && own->head_dim != codes->head_dim)
    fail("the head width of out is ", own->head_dim, "; expected ", codes->head_dim);
  outputs_.out = std::bit_cast<MutableTensor>(Tensor(written));
  if (own && own->scales) outputs_.scales = std::bit_cast<MutableTensor>(*own->scales);
}

Results::Results(Arrays& arrays, nb::handle q, const Operand& queries, int64_t v_head_dim, const Options& options,
                 nb::handle out, nb::handle return_lse)
    : Results(arrays, q, out, describe_outputs(queries, v_head_dim, options),
              describe_codes(queries, v_head_dim, options), read_flag("return_lse", return_lse)) {}

nb::object Results::to_python() const {
  const nb::object out = given_ ? out_ : operand_as_result(like_, out_);
  return lse_.is_valid() ? nb::make_tuple(out, as_result(like_, lse_)) : out;
}

std::optional<Quantized> describe_codes(const Operand& q, int64_t v_head_dim, const Options& options) {
  if (!options.out_format) return std::nullopt;
  const Tensor values = Tensor(describe_outputs(q, v_head_dim, {.layout = options.layout}).out).on({});
  return describe_quantized(values, {*options.out_format}, Role::q, options.layout);
}

int64_t head_dim_of(const Operand& operand) {
  return operand.quantized ? operand.quantized->head_dim : operand.shape[std::max(operand.rank - 1, 0)];
}

ForwardResults read_forward_results(Arrays& arrays, nb::handle out, nb::handle lse, nb::handle d_out,
                                    nb::handle d_lse) {
  return {arrays.read("out", out), arrays.read("lse", lse), arrays.read("d_out", d_out),
          arrays.read_optional("d_lse", d_lse)};
}

GradientArrays::GradientArrays(Arrays& arrays, nb::handle like, const std::array<Operand, 3>& inputs,
                               const std::optional<Tensor>& mask, const std::optional<Tensor>& sinks)
    : like_(nb::borrow(like)) {
  const auto add = [&](Tensor form, DType dtype) {
    form.dtype = dtype;
    const auto [array, view] = arrays.create(like_, form);
    arrays_.append(array);
    return view;
  };
  const auto add_optional = [&](const std::optional<Tensor>& input) {
    if (!input) arrays_.append(nb::none());
    return input ? std::optional(add(*input, DType::float32)) : std::nullopt;
  };
  const auto& [q, k, v] = inputs;
  gradients_ = {add(q, q.dtype), add(k, k.dtype), add(v, v.dtype), add_optional(mask), add_optional(sinks)};
}

nb::tuple GradientArrays::to_python() const {
  nb::list results;
  for (const nb::handle array : arrays_) results.append(array.is_none() ? nb::none() : as_result(like_, array));
  return nb::tuple(results);
}

}  // namespace fourstroke::python
