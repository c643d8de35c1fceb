#include "arrays.h"

#include <bit>

#include "dlpack.h"
#include "options.h"

namespace fourstroke::python {
namespace {

struct ElementType {
  const char* name;
  std::uint8_t code, bits;  ///< DLPack's.
};

/// In the order of DType.
constexpr ElementType kTypes[] = {
    {"float32", kDLFloat, 32},
    {"float16", kDLFloat, 16},
    {"bfloat16", kDLBfloat, 16},
    {"float64", kDLFloat, 64},
    {"bool", kDLBool, 8},
    {"int32", kDLInt, 32},
    {"int64", kDLInt, 64},
    {"int8", kDLInt, 8},
    {"uint8", kDLUInt, 8},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
    {"float8_e8m0fnu", kDLFloat8_e8m0fnu, 8},
};

/// Parts of fourstroke._arrays, which knows the frameworks. They live as long as the interpreter.
struct {
  nb::handle ndarray, numpy_empty, numpy_dtypes, dtype_attribute, frameworks;
  std::array<nb::handle, std::size(kTypes)> dtype_names;
  std::array<nb::handle, std::size(kTypes)> numpy_types;  ///< The first dtype object that was met for each.
  nb::handle quantized;                                   ///< fs.Quantized, which registers itself.
} helpers;

[[noreturn]] void refuse_array(const char* name, nb::handle array, nb::handle reason) {
  const nb::object error = ask_framework(array, "refusal", name, array, reason);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

/// A DLPack capsule or a NumPy array.
nb::object exported(const char* name, nb::handle array, nb::handle first_on_device) try {
  const DLPackExchangeAPI* api = dlpack::exchange_api(array.type());
  if (api != nullptr) return dlpack::exchange(*api, array);
  if (!first_on_device.is_valid()) return ask_framework(array, "export", array);
  return ask_framework(array, "export_beside", array, framework(first_on_device), first_on_device);
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
  refuse_array(name, array, error.value());
}

[[noreturn]] void refuse_dtype(const char* name, nb::handle array) {
  fail<TypeError>(name, " is ", nb::str(nb::getattr(array, "dtype", nb::str("of an unknown type"))).c_str(),
                  "; expected float32, float16 or bfloat16 for values, bool for masks, and int32 or int64 for indices");
}

[[noreturn]] void refuse_read_only(const char* name) {
  fail(name, " is read-only; expected an array that can be written");
}

MutableTensor with_rank(const char* name, int64_t rank) {
  if (rank > kMaxRank) fail(name, " has ", rank, " axes; expected at most ", kMaxRank);
  MutableTensor tensor;
  tensor.rank = static_cast<int>(rank);
  return tensor;
}

/// Unlike isinstance(), runs no Python code.
bool is_instance(nb::handle object, nb::handle type) {
  return type.is_valid() && PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_plain_numpy(nb::handle array) { return array.type().is(helpers.ndarray); }
bool is_numpy(nb::handle array) { return is_plain_numpy(array) || is_instance(array, helpers.ndarray); }
bool is_quantized(nb::handle array) { return !is_plain_numpy(array) && is_instance(array, helpers.quantized); }

/// NumPy itself cannot export the types of ml_dtypes.
nb::ndarray<nb::array_api> to_dlpack(nb::handle array) {
  Arrays arrays;
  const MutableTensor tensor = arrays.write("array", array);
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
  const ElementType& type = kTypes[static_cast<int>(tensor.dtype)];
  return {tensor.data, shape.size(), shape.data(), array, tensor.strides.data(), {type.code, type.bits, 1}};
}

/// NumPy has one dtype object for each type, so its address mostly tells. Any other is looked up by name.
DType numpy_type(const char* name, nb::handle array) {
  const nb::object dtype = nb::getattr(array, helpers.dtype_attribute);
  for (std::size_t n = 0; n < std::size(kTypes); ++n) {
    if (helpers.numpy_types[n].is(dtype)) return static_cast<DType>(n);
  }
  const int code = nb::cast<int>(helpers.numpy_dtypes[dtype]);
  if (code < 0) refuse_dtype(name, array);
  if (!helpers.numpy_types[code].is_valid() && dtype.attr("metadata").is_none())
    helpers.numpy_types[code] = dtype.inc_ref();
  return static_cast<DType>(code);
}

nb::tuple to_tuple(const std::array<int64_t, kMaxRank>& numbers, int count) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(count));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int n = 0; n < count; ++n) PyTuple_SetItem(tuple.ptr(), n, nb::int_(numbers[n]).release().ptr());
  return tuple;
}

/// DLPack has no device type for an NPU. Its type for extensions serves other accelerators too, so the framework
/// decides.
DeviceKind kind_of(int device, nb::handle array) {
  if (device == kDLCUDA || device == kDLCUDAManaged) return DeviceKind::cuda;
  return device == kDLExtDev && nb::cast<bool>(ask_framework(array, "is_on_npu", array)) ? DeviceKind::ascend
                                                                                         : DeviceKind::cpu;
}

}  // namespace

nb::object framework(nb::handle array) { return helpers.frameworks[array.type()]; }

Arrays::~Arrays() {
  sleep_if_abandoned();
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
}

MutableTensor Arrays::view(const char* name, nb::handle array, bool writable) {
  admit(name, array, writable);
  const MutableTensor tensor = view_admitted(name, array, writable);
  // For a plain tensor, no Python code runs between the export and this, so no other thread can swap the storage.
  if (!is_numpy(array)) owners_.push_front(ask_framework(array, "storage_of", array));
  return tensor;
}

std::pair<nb::object, MutableTensor> Arrays::create(nb::handle like, const Tensor& form) {
  const nb::object array = new_array(like, form);
  return {array, view_admitted("a result", array, true)};
}

MutableTensor Arrays::view_admitted(const char* name, nb::handle array, bool writable) {
  if (is_numpy(array)) return view_numpy(name, array, writable);
  const nb::object& owner = owners_.emplace_front(exported(name, array, first_on_device_));
  if (is_numpy(owner)) return view_numpy(name, owner, writable);
  const dlpack::Contents contents = dlpack::contents(owner);
  if (contents.tensor == nullptr) refuse_array(name, array, nb::str("its DLPack capsule is not of version 0 or 1"));
  if (writable && !contents.writable) refuse_read_only(name);
  const DLTensor& source = *contents.tensor;
  const int device = source.device.device_type;
  const DeviceKind kind = with_devices_ ? kind_of(device, array) : DeviceKind::cpu;
  if (kind == DeviceKind::cpu && device != kDLCPU && device != kDLCUDAHost) {
    refuse_array(name, array, nb::str("it is on DLPack device type {}").format(device));
  }
  const auto* type = std::find_if(std::begin(kTypes), std::end(kTypes), [&](const ElementType& known) {
    return known.code == source.dtype.code && known.bits == source.dtype.bits;
  });
  if (type == std::end(kTypes) || source.dtype.lanes != 1) refuse_dtype(name, array);
  MutableTensor tensor = with_rank(name, source.ndim);
  tensor.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  tensor.dtype = static_cast<DType>(type - kTypes);
  std::copy_n(source.shape, tensor.rank, tensor.shape.begin());
  if (source.strides == nullptr) {
    tensor = {tensor.data, tensor.dtype, {source.shape, source.shape + tensor.rank}};
  } else {
    std::copy_n(source.strides, tensor.rank, tensor.strides.begin());
  }
  if (kind != DeviceKind::cpu && !first_on_device_.is_valid()) first_on_device_ = nb::borrow(array);
  return tensor.on({kind, source.device.device_id});
}

Operand Arrays::operand(const char* name, nb::handle array, bool writable) {
  if (!is_quantized(array)) return Tensor(view(name, array, writable));
  const auto part = [&](const char* field) {
    const nb::object value = array.attr(field);
    return value.is_none() ? std::nullopt
                           : std::optional<Tensor>(view((std::string(name) + "." + field).c_str(), value, writable));
  };
  return Quantized{.format = read_format("format", array.attr("format")),
                   .role = read_role(array.attr("role")),
                   .layout = read_layout(array.attr("layout")),
                   .data = part("data").value_or(Tensor()),
                   .scales = part("scales"),
                   .zero_points = part("zero_points"),
                   .dtype = read_dtype(array.attr("dtype")),
                   .head_dim = read_integer("head_dim", array.attr("head_dim"))};
}

/// By the buffer protocol without a format string, which the types of ml_dtypes do not have.
MutableTensor Arrays::view_numpy(const char* name, nb::handle array, bool writable) {
  const DType dtype = numpy_type(name, array);
  Py_buffer& buffer = buffers_.emplace_front();
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  if (writable && buffer.readonly != 0) refuse_read_only(name);
  MutableTensor tensor = with_rank(name, buffer.ndim);
  tensor.data = buffer.buf;
  tensor.dtype = dtype;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = buffer.shape[axis];
    // Sizes are powers of two, and four divisions for each array would show in a tiny call.
    tensor.strides[axis] = buffer.strides[axis] >> std::countr_zero(static_cast<std::size_t>(buffer.itemsize));
    if (buffer.shape[axis] > 1 && tensor.strides[axis] * buffer.itemsize != buffer.strides[axis]) {
      fail(name, " has a stride of ", buffer.strides[axis], " bytes; expected a multiple of ", buffer.itemsize);
    }
  }
  return tensor;
}

void admit(const char* name, nb::handle array, bool writable) {
  if (!is_numpy(array)) ask_framework(array, "admit", name, array, writable);
}

nb::tuple shape_of(const Tensor& tensor) { return to_tuple(tensor.shape, tensor.rank); }
const char* dtype_name(DType dtype) { return kTypes[static_cast<int>(dtype)].name; }
int64_t element_bytes(DType dtype) { return kTypes[static_cast<int>(dtype)].bits / 8; }

nb::object new_array(nb::handle like, const Tensor& form) {
  const int type = static_cast<int>(form.dtype);
  std::array<int64_t, kMaxRank> strides{};
  int64_t size = 1;
  for (int axis = form.rank - 1; axis >= 0; --axis) {
    strides[axis] = size;
    if (__builtin_mul_overflow(size, std::max<int64_t>(form.shape[axis], 1), &size)) {
      fail("a result would have shape ", nb::str(shape_of(form)).c_str(), "; expected fewer than 2^63 elements");
    }
  }
  // Going through the framework's Python method would take a third of a tiny call.
  if (const nb::handle known = helpers.numpy_types[type]; known.is_valid() && is_numpy(like)) {
    const nb::tuple shape = shape_of(form);
    return taking_gil([&] { return helpers.numpy_empty(shape, known); });
  }
  return ask_framework(like, "empty", like, shape_of(form), to_tuple(strides, form.rank), helpers.dtype_names[type]);
}

nb::object as_result(nb::handle like, nb::handle array) {
  return like.type().is(array.type()) ? nb::borrow(array) : ask_framework(like, "adopt", like, array);
}

nb::object operand_as_result(nb::handle like, nb::handle operand) {
  return is_quantized(operand) ? operand.attr("_as_result")(like) : as_result(like, operand);
}

nb::object framework_of(nb::handle q) { return is_quantized(q) ? nb::getattr(q, "data") : nb::borrow(q); }

nb::object to_python(const Quantized& quantized, const std::function<nb::object(const Tensor&)>& make) {
  using nb::literals::operator""_a;
  return helpers.quantized(make(quantized.data), quantized.scales ? make(*quantized.scales) : nb::none(),
                           "zero_points"_a = quantized.zero_points ? make(*quantized.zero_points) : nb::none(),
                           "format"_a = name_in(kFormats, quantized.format), "role"_a = name_in(kRoles, quantized.role),
                           "layout"_a = name_in(kLayouts, quantized.layout), "dtype"_a = dtype_name(quantized.dtype),
                           "head_dim"_a = quantized.head_dim);
}

void bind_arrays(nb::module_& module) {
  const nb::module_ arrays = nb::module_::import_("fourstroke._arrays");
  nb::list names;
  for (std::size_t n = 0; n < std::size(kTypes); ++n)
    names.append(helpers.dtype_names[n] = PyUnicode_InternFromString(kTypes[n].name));
  const nb::module_ numpy = nb::module_::import_("numpy");
  helpers.ndarray = nb::getattr(numpy, "ndarray").release();
  helpers.numpy_empty = nb::getattr(numpy, "empty").release();
  helpers.dtype_attribute = PyUnicode_InternFromString("dtype");
  helpers.numpy_dtypes = arrays.attr("DtypeCodes")(names).release();
  helpers.frameworks = nb::getattr(arrays, "FRAMEWORKS").release();
  module.def("register_quantized", [](nb::object type) { helpers.quantized = type.release(); });
  module.def("to_dlpack", to_dlpack);
}

}  // namespace fourstroke::python
