// Python's keyword arguments as Options.
#pragma once

#include <string_view>

#include "arrays.h"

namespace fourstroke::python {

int64_t read_integer(const char* name, nb::handle value);
bool read_flag(const char* name, nb::handle value);
std::string_view read_text(const char* name, nb::handle value);
Layout read_layout(nb::handle value);

/// None leaves an option at its default. An unknown name is an error.
Options read_options(const nb::dict& keywords, Arrays& arrays);

}  // namespace fourstroke::python
