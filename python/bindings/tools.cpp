// What the command line's tools need beyond the public API. No other file here includes a private header.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "cpu/ceilings.h"
#include "module.h"
#include "options.h"
#include "tools/ascend.h"
#include "unlocked.h"

namespace fourstroke::python {
namespace {

template <class Job>
std::string on_chip([[maybe_unused]] const nb::args& given, [[maybe_unused]] const Job& job) {
#ifdef FOURSTROKE_ASCEND
  Arrays arrays;
  const tools::AscendCall call{arrays.operand("q", given[0]),
                               arrays.operand("k", given[1]),
                               arrays.operand("v", given[2]),
                               read_options(nb::cast<nb::dict>(given[5]), arrays),
                               std::string(read_text("target", given[3])),
                               nb::cast<Overrides>(given[4])};
  std::string json;
  run_interruptibly([&] { json = job(call); });
  return json;
#else
  fail("this build has no Ascend tools; build it with FOURSTROKE_ASCEND=ON");
#endif
}

}  // namespace

void bind_tools(nb::module_& module) {
  module.def("simulate", [](const nb::args& given) {
    const auto with_values = nb::cast<std::optional<bool>>(given[6]);
    const auto with_timeline = nb::cast<bool>(given[7]);
    return on_chip(given, [&](const auto& call) { return tools::simulate(call, with_values, with_timeline); });
  });
  module.def("tune",
             [](const nb::args& given) { return on_chip(given, [](const auto& call) { return tools::tune(call); }); });
  module.def("export_problem", [](const nb::args& given) {
    const auto folder = nb::cast<nb::bytes>(given[6]);
    const std::filesystem::path path = std::string(folder.c_str(), folder.size());
    const auto estimated_us = nb::cast<double>(given[7]);
    on_chip(given, [&](const auto& call) { return tools::export_problem(call, path, estimated_us), std::string(); });
  });
  module.def("measure_fma_peak", cpu::measure_fma_peak);
  module.def("measure_bfloat16_peak", cpu::measure_bfloat16_peak);
  module.def("measure_integer_peak", cpu::measure_integer_peak);
  module.def("measure_read_bandwidth",
             [](const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& memory, int streams, bool prefetch) {
               return cpu::measure_read_bandwidth({static_cast<const std::byte*>(memory.data()), memory.nbytes()},
                                                  streams, prefetch);
             });
}

}  // namespace fourstroke::python
