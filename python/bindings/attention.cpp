#include "devices.h"
#include "fourstroke/key_mass.h"
#include "module.h"
#include "options.h"
#include "results.h"
#include "unlocked.h"

namespace fourstroke::python {
namespace {

nb::object attend(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle return_lse,
                  const nb::dict& keywords) {
  Arrays arrays(/*with_devices=*/true);
  const std::array inputs{arrays.operand("q", q), arrays.operand("k", k), arrays.operand("v", v)};
  const bool on_host = inputs[0].device == kHost;
  Options options = read_options(on_host ? keywords : with_lists_uploaded(q, keywords), arrays);
  // Before planning, whose cost grows with the result: one that is too large for the memory is refused at once.
  const Results results(arrays, q, inputs[0], head_dim_of(inputs[2]), options, out, return_lse);
  if (on_host) {
    run_interruptibly([&] { attention(inputs[0], inputs[1], inputs[2], results.outputs(), options); });
  } else {
    if (!options.out_format) options.out_dtype = results.outputs().out.dtype;
    Arguments arguments;
    run_plan(plan(inputs[0], inputs[1], inputs[2], options), arrays, q, inputs, results.outputs(), arguments);
  }
  return results.to_python();
}

nb::tuple differentiate(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, nb::handle d_out,
                        nb::handle d_lse, bool with_mask, const nb::dict& keywords) {
  Arrays arrays;
  const Options options = read_options(keywords, arrays);
  const std::array<Operand, 3> inputs{arrays.read("q", q), arrays.read("k", k), arrays.read("v", v)};
  const ForwardResults forward = read_forward_results(arrays, out, lse, d_out, d_lse);
  if (with_mask && !options.mask) fail("the gradient of the mask is asked for, but there is no mask");
  const GradientArrays results(arrays, q, inputs, with_mask ? options.mask : std::nullopt, options.sinks);
  run_interruptibly(
      [&] { attention_backward(inputs[0], inputs[1], inputs[2], forward, results.gradients(), options); });
  return results.to_python();
}

nb::object weigh_keys(nb::handle q, nb::handle k, const nb::dict& keywords) {
  Arrays arrays;
  const std::array inputs{arrays.operand("q", q), arrays.operand("k", k)};
  const Options options = read_options(keywords, arrays);
  const nb::object like = framework_of(q);
  const auto mass = arrays.create(like, describe_key_mass(inputs[0], inputs[1], options));
  run_interruptibly([&] { key_mass(inputs[0], inputs[1], mass.second, options); });
  return as_result(like, mass.first);
}

nb::object merge_results(const nb::list& outs, const nb::list& lses, nb::handle layout_name) {
  Arrays arrays(/*with_devices=*/true);
  std::vector<Tensor> out_tensors;
  std::vector<Tensor> lse_tensors;
  for (const nb::handle out : outs) out_tensors.push_back(arrays.read("one of outs", out));
  for (const nb::handle lse : lses) lse_tensors.push_back(arrays.read("one of lses", lse));
  const Layout layout = read_layout(layout_name);
  // The results are shaped after the first part. Without one, this call throws the library's own message.
  if (out_tensors.empty() || lse_tensors.empty()) merge(out_tensors, lse_tensors, {}, layout);
  void* stream = stream_of(outs[0], out_tensors[0]);
  const Outputs described{std::bit_cast<MutableTensor>(out_tensors[0]), std::bit_cast<MutableTensor>(lse_tensors[0])};
  const Results results(arrays, outs[0], nb::none(), described, std::nullopt, true);
  Outputs outputs = results.outputs();
  outputs.stream = stream;
  run_interruptibly([&] { merge(out_tensors, lse_tensors, outputs, layout); });
  return results.to_python();
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("attention", attend, any, any, any, any, any, nb::arg());
  module.def("attention_backward", differentiate, any, any, any, any, any, any, any, nb::arg(), nb::arg());
  module.def("key_mass", weigh_keys, any, any, nb::arg());
  module.def("merge", merge_results, nb::arg(), nb::arg(), any);
}

}  // namespace fourstroke::python
