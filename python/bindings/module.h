// The parts of the extension module.
#pragma once

#include <nanobind/nanobind.h>

namespace fourstroke::python {

void bind_attention(nanobind::module_& module);

}  // namespace fourstroke::python
