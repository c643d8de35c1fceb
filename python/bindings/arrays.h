// Views of Python arrays, without copies and without linking any framework.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <forward_list>
#include <functional>
#include <optional>

#include "errors.h"
#include "fourstroke/attention.h"
#include "unlocked.h"

namespace fourstroke::python {

namespace nb = nanobind;
using std::int64_t;

/// Keeps the arrays that it has viewed alive and in place. Needs the GIL, also to be destroyed.
class Arrays {
 public:
  /// Without `with_devices`, it refuses an array on a CUDA device or an NPU as it does one on any other.
  explicit Arrays(bool with_devices = false) : with_devices_(with_devices) {}
  Arrays(const Arrays&) = delete;
  Arrays& operator=(const Arrays&) = delete;
  ~Arrays();

  Tensor read(const char* name, nb::handle array) { return view(name, array, false); }
  std::optional<Tensor> read_optional(const char* name, nb::handle array) {
    return array.is_none() ? std::nullopt : std::optional(read(name, array));
  }
  MutableTensor write(const char* name, nb::handle array) { return view(name, array, true); }
  /// An array or an fs.Quantized.
  Operand operand(const char* name, nb::handle array, bool writable = false);
  /// new_array() with its view.
  std::pair<nb::object, MutableTensor> create(nb::handle like, const Tensor& form);

 private:
  MutableTensor view(const char* name, nb::handle array, bool writable);
  MutableTensor view_admitted(const char* name, nb::handle array, bool writable);
  MutableTensor view_numpy(const char* name, nb::handle array, bool writable);

  bool with_devices_;
  nb::object first_on_device_;  ///< The call will run on the stream of this array.
  std::forward_list<Py_buffer> buffers_;
  std::forward_list<nb::object> owners_;
};

/// The fourstroke._arrays.Framework that serves this array.
nb::object framework(nb::handle array);

template <class... Values>
nb::object ask_framework(nb::handle array, const char* method, const Values&... values) {
  const nb::object function = framework(array).attr(method);
  return taking_gil([&] { return function(values...); });
}

/// Lets the array's framework refuse what its memory does not show, such as a gradient that would be lost.
void admit(const char* name, nb::handle array, bool writable);

nb::tuple shape_of(const Tensor& tensor);
const char* dtype_name(DType dtype);
int64_t element_bytes(DType dtype);

/// An uninitialized, contiguous array with the shape and type of `form`. Once it is filled, as_result() gives it the
/// type of `like`.
nb::object new_array(nb::handle like, const Tensor& form);
nb::object as_result(nb::handle like, nb::handle array);

/// The same for an array or an fs.Quantized.
nb::object operand_as_result(nb::handle like, nb::handle operand);

/// The array whose type results take: q itself, or its codes.
nb::object framework_of(nb::handle q);

/// An fs.Quantized over the arrays that `make` gives for the codes, the scales and the zero points.
nb::object to_python(const Quantized& quantized, const std::function<nb::object(const Tensor&)>& make);

void bind_arrays(nb::module_& module);

}  // namespace fourstroke::python
