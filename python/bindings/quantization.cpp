#include "devices.h"
#include "fourstroke/write_kv.h"
#include "module.h"
#include "options.h"
#include "results.h"
#include "unlocked.h"

namespace fourstroke::python {
namespace {

nb::object quantize_array(nb::handle x, nb::handle how, nb::handle role, nb::handle layout) {
  Arrays arrays;
  const Tensor values = arrays.read("x", x);
  const Quantization settings = read_quantization("format", how);
  const nb::object result = to_python(describe_quantized(values, settings, read_role(role), read_layout(layout)),
                                      [&](const Tensor& array) { return new_array(x, array); });
  const Operand codes = arrays.operand("result", result, true);
  run_interruptibly([&] { quantize_into(values, settings, codes.quantized.value_or(Quantized{})); });
  return operand_as_result(x, result);
}

/// Also serves to validate it.
nb::tuple quantized_shape(nb::handle x) {
  Arrays arrays(/*with_devices=*/true);
  return shape_of(describe_values(arrays.operand("x", x).quantized.value_or(Quantized{})));
}

nb::object dequantize_array(nb::handle x) {
  Arrays arrays;
  const Quantized codes = arrays.operand("x", x).quantized.value_or(Quantized{});
  Outputs described{std::bit_cast<MutableTensor>(describe_values(codes))};
  described.out.dtype = DType::float32;
  const Results results(arrays, x, nb::none(), described, std::nullopt, false);
  run_interruptibly([&] { dequantize(codes, results.outputs().out); });
  return results.to_python();
}

void write_arrays(nb::handle k, nb::handle v, nb::handle k_pool, nb::handle v_pool, nb::handle slots,
                  nb::handle layout_name) {
  Arrays arrays(/*with_devices=*/true);
  const auto pool = [&](const char* name, nb::handle array) {
    const std::optional<Quantized> codes = arrays.operand(name, array).quantized;
    if (!codes) return Pool(arrays.write(name, array));
    // Scales that several rows share are only read, so they may be read-only or a plain number.
    arrays.write(name, array.attr("data"));
    return Pool(fits_scales(*codes) ? arrays.operand(name, array, true).quantized.value_or(*codes) : *codes);
  };
  const Tensor keys = arrays.read("k", k);
  const std::optional<Tensor> values = arrays.read_optional("v", v);
  const Pool key_pages = pool("k_pool", k_pool);
  const std::optional<Pool> value_pages = v_pool.is_none() ? std::nullopt : std::optional(pool("v_pool", v_pool));
  void* stream = stream_of(k, keys);
  const bool listed = PyList_Check(slots.ptr()) || PyTuple_Check(slots.ptr()) || PyRange_Check(slots.ptr());
  const Tensor places =
      arrays.read("slots", listed && keys.device != kHost ? ask_framework(k, "upload", k, slots) : nb::borrow(slots));
  const Layout layout = read_layout(layout_name);
  const Unlocked unlocked;  // Never interrupted: the pools would be left half written.
  write_kv(keys, values, key_pages, value_pages, places, layout, nullptr, stream);
}

}  // namespace

void bind_quantization(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("quantize", quantize_array, any, any, any, any);
  module.def("quantized_shape", quantized_shape);
  module.def("write_kv", write_arrays, any, any, any, any, any, any);
  module.def("dequantize", dequantize_array);
}

}  // namespace fourstroke::python
