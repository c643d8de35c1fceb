// The parts of the extension module.
#pragma once

#include <nanobind/nanobind.h>

namespace fourstroke::python {

void bind_tools(nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_plans(nanobind::module_& module);
void bind_programs(nanobind::module_& module);
void bind_quantization(nanobind::module_& module);
void bind_serving(nanobind::module_& module);

}  // namespace fourstroke::python
