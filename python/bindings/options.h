// Python's keyword arguments as Options.
#pragma once

#include <string_view>

#include "arrays.h"
#include "plan/overrides.h"

namespace fourstroke::python {

int64_t read_integer(const char* name, nb::handle value);
bool read_flag(const char* name, nb::handle value);
std::string_view read_text(const char* name, nb::handle value);
Layout read_layout(nb::handle value);
Format read_format(const char* name, nb::handle value);
/// From the tuple (format, granularity, symmetric, scale_rule).
Quantization read_quantization(const char* name, nb::handle how);
Role read_role(nb::handle value);
DType read_dtype(nb::handle value);

/// The enumerator at the place of the value among the choices.
template <class Enum>
Enum read_choice(const char* name, nb::handle value, std::initializer_list<std::string_view> choices) {
  const std::string_view text = read_text(name, value);
  check_one_of(name, text, choices);
  return static_cast<Enum>(std::find(choices.begin(), choices.end(), text) - choices.begin());
}

/// None leaves an option at its default. An unknown name is an error.
Options read_options(const nb::dict& keywords, Arrays& arrays);

}  // namespace fourstroke::python
