#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "api/ascend_trial.h"
#include "module.h"
#include "options.h"

namespace fourstroke::python {
namespace {

/// The outcome's JSON. Like planning, it reads only the shapes and types of q, k and v.
std::string simulate(nb::handle q, nb::handle k, nb::handle v, nb::handle target, const Overrides& overrides,
                     const nb::dict& keywords) {
  const ascend::Chip& chip = ascend::chip_of_target(read_text("target", target));
  Arrays arrays;
  const Tensor queries = arrays.read("q", q);
  const Tensor keys = arrays.read("k", k);
  const Tensor values = arrays.read("v", v);
  const Problem problem = make_problem(queries, keys, values, read_options(keywords, arrays));
  const nb::gil_scoped_release unlocked;
  const ascend::Trial trial(problem, chip, overrides, /*seed=*/1);
  return trial.to_json(trial.run());
}

}  // namespace

void bind_ascend(nb::module_& module) { module.def("simulate", simulate); }

}  // namespace fourstroke::python
