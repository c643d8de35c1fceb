// The plans behind fs.Plan and fs.BackwardPlan.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <cstring>

#include "devices.h"
#include "module.h"
#include "options.h"
#include "results.h"
#include "unlocked.h"

namespace fourstroke::python {
namespace {

/// A number or a list. The tensor has been through planning, so it holds integers and has at most one axis.
nb::object copy_integers(const Tensor& tensor) {
  const auto entry = [&](int64_t n) {
    const std::byte* place =
        static_cast<const std::byte*>(tensor.data) + n * tensor.strides[0] * element_bytes(tensor.dtype);
    const auto read_as = [place](auto value) {
      std::memcpy(&value, place, sizeof value);
      return nb::int_(value);
    };
    return tensor.dtype == DType::int32 ? read_as(std::int32_t{}) : read_as(int64_t{});
  };
  if (tensor.rank == 0) return entry(0);
  nb::list values;
  for (int64_t n = 0; n < tensor.shape[0]; ++n) values.append(entry(n));
  return values;
}

/// What a plan was made from. It keeps the arrays among the options as Python objects, and views them anew in each run,
/// since their memory may have moved. So the C++ plan's own pointers are never used.
class Description {
 public:
  Description(Arrays& arrays, nb::handle q, nb::handle k, nb::handle v, const nb::dict& keywords, nb::handle out)
      : inputs{arrays.operand("q", q), arrays.operand("k", k), arrays.operand("v", v)} {
    keywords_.update(on_host() ? keywords : with_lists_uploaded(q, keywords));
    options = read_options(keywords_, arrays);
    if (!out.is_none() && !options.out_format) options.out_dtype = arrays.read("out", out).dtype;
  }

  /// To be called once planning has accepted the options. Host lengths are copied, as the caller may change them later.
  void keep(Arrays& arrays) {
    for (const auto [name, value] : nb::cast<nb::dict>(keywords_.attr("copy")())) {
      const Belongs owner = belongs(name);
      if (value.is_none() || owner == Belongs::to_plan) continue;
      if (owner == Belongs::to_lengths && nb::isinstance<nb::int_>(value)) continue;
      if (owner == Belongs::to_lengths && on_host()) {
        keywords_[name] = copy_integers(arrays.read("lengths", value));
      } else {
        arguments_[name] = value;
      }
    }
  }

  /// Fills in the arguments of a run. If the plan cannot serve it, as it has other lengths, lacks a planned tensor or
  /// has a result of another type, this returns the options to plan with instead.
  std::optional<Options> prepare(Arrays& arrays, nb::handle q, const nb::dict& tensors, DType out_dtype,
                                 DType planned_dtype, Arguments& arguments) const {
    bool replan = !options.out_format && out_dtype != planned_dtype;
    if (tensors.empty() && !replan) {
      read_arguments(arguments_, arrays, arguments);
      return std::nullopt;
    }
    nb::dict all, changes;
    all.update(arguments_);
    for (const auto [name, value] : on_host() ? tensors : with_lists_uploaded(q, tensors)) {
      const Belongs owner = belongs(name);
      if (owner == Belongs::to_plan)
        fail<TypeError>(nb::str(name).c_str(), " is part of the plan; a run takes only tensors and a seed");
      const bool was_given = keywords_.contains(name) && !keywords_[name].is_none();
      const bool is_length = owner == Belongs::to_lengths;
      if (!was_given && !value.is_none() && !is_length && !name.equal(nb::str("seed"))) {
        fail(nb::str(name).c_str(), " is given, but the plan was made without one");
      }
      if (value.is_none() && all.contains(name)) nb::del(all[name]);
      const bool shapes_plan =
          value.is_none() ? was_given : is_length && (on_host() || !was_given || nb::isinstance<nb::int_>(value));
      if (shapes_plan) changes[name] = value;
      if (!shapes_plan && !value.is_none()) all[name] = value;
      replan |= shapes_plan;
    }
    read_arguments(all, arrays, arguments);
    if (!replan) return std::nullopt;
    nb::dict keywords;
    for (const nb::dict& part : {keywords_, all, changes}) keywords.update(part);
    Options changed = read_options(keywords, arrays);
    if (!changed.block_mask) changed.block_size.reset();
    if (!changed.out_format) changed.out_dtype = out_dtype;
    if (!std::holds_alternative<Tensor>(changed.q_offset)) arguments.q_offset.reset();
    return changed;
  }

  std::array<Operand, 3> inputs;  ///< Their memory may be gone, and is never read.
  Options options;                ///< Likewise its tensors.

 private:
  [[nodiscard]] bool on_host() const { return inputs[0].device == kHost; }

  nb::dict keywords_;
  nb::dict arguments_;  ///< The part of them that each run reads.
};

class ForwardPlanObject {
 public:
  ForwardPlanObject(Description description, std::string target, Overrides overrides)
      : description_(std::move(description)),
        target_(std::move(target)),
        overrides_(std::move(overrides)),
        plan_(plan_for(description_.options)) {
    const auto& [q, k, v] = description_.inputs;
    Options options = description_.options;
    const std::optional<DType> asked = std::exchange(options.out_dtype, std::nullopt);
    described_ = describe_outputs(q, head_dim_of(v), options);
    codes_ = describe_codes(q, head_dim_of(v), options);
    out_dtype_ = asked.value_or(described_.out.dtype);
  }

  nb::object run(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle return_lse,
                 const nb::dict& tensors) const {
    Arrays arrays(/*with_devices=*/true);
    const std::array inputs{arrays.operand("q", q), arrays.operand("k", k), arrays.operand("v", v)};
    const Results results(arrays, q, out, described_, codes_, read_flag("return_lse", return_lse));
    Arguments arguments;
    const std::optional<Options> changed =
        description_.prepare(arrays, q, tensors, results.outputs().out.dtype, out_dtype_, arguments);
    run_plan(changed ? plan_for(*changed) : plan_, arrays, q, inputs, results.outputs(), arguments);
    return results.to_python();
  }

  Description& description() { return description_; }
  [[nodiscard]] std::string to_json() const { return plan_.to_json(); }
  [[nodiscard]] std::string report() const { return plan_.report(); }

 private:
  [[nodiscard]] Plan plan_for(const Options& options) const {
    const auto& [q, k, v] = description_.inputs;
    return plan(q, k, v, options, target_, overrides_);
  }

  Description description_;
  std::string target_;
  Overrides overrides_;
  Plan plan_;
  Outputs described_;
  std::optional<Quantized> codes_;
  DType out_dtype_;
};

class BackwardPlanObject {
 public:
  BackwardPlanObject(Description description, bool mask_gradient)
      : description_(std::move(description)), mask_gradient_(mask_gradient), plan_(plan_for(description_.options)) {}

  nb::tuple run(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, nb::handle d_out,
                nb::handle d_lse, const nb::dict& tensors) const {
    Arrays arrays;
    const std::array<Operand, 3> inputs{arrays.read("q", q), arrays.read("k", k), arrays.read("v", v)};
    const ForwardResults forward = read_forward_results(arrays, out, lse, d_out, d_lse);
    Arguments arguments;
    const DType planned_dtype = description_.options.out_dtype.value_or(description_.inputs[0].dtype);
    const std::optional<Options> changed =
        description_.prepare(arrays, q, tensors, forward.out.dtype, planned_dtype, arguments);
    const BackwardPlan chosen = changed ? plan_for(*changed) : plan_;
    const GradientArrays results(arrays, q, inputs, mask_gradient_ ? arguments.mask : std::nullopt, arguments.sinks);
    run_interruptibly(
        [&] { chosen.run_with(inputs[0], inputs[1], inputs[2], forward, results.gradients(), arguments); });
    return results.to_python();
  }

  Description& description() { return description_; }
  [[nodiscard]] std::string to_json() const { return plan_.to_json(); }

 private:
  [[nodiscard]] BackwardPlan plan_for(const Options& options) const {
    const auto& [q, k, v] = description_.inputs;
    if (q.quantized || k.quantized || v.quantized) fail("the backward pass does not take a quantized q, k or v");
    return plan_backward(q, k, v, options, mask_gradient_);
  }

  Description description_;
  bool mask_gradient_;
  BackwardPlan plan_;
};

ForwardPlanObject make_forward(nb::handle q, nb::handle k, nb::handle v, nb::handle target, const Overrides& overrides,
                               const nb::dict& keywords, nb::handle out) {
  Arrays arrays(/*with_devices=*/true);
  ForwardPlanObject made({arrays, q, k, v, keywords, out},
                         std::string(target.is_none() ? "" : read_text("target", target)), overrides);
  made.description().keep(arrays);
  return made;
}

BackwardPlanObject make_backward(nb::handle q, nb::handle k, nb::handle v, nb::handle mask_gradient,
                                 const nb::dict& keywords, nb::handle out) {
  Arrays arrays(/*with_devices=*/true);
  BackwardPlanObject made({arrays, q, k, v, keywords, out}, read_flag("mask_gradient", mask_gradient));
  made.description().keep(arrays);
  return made;
}

}  // namespace

void bind_plans(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ForwardPlanObject>(module, "Plan")
      .def("run", &ForwardPlanObject::run, any, any, any, any, any, nb::arg())
      .def("to_json", &ForwardPlanObject::to_json)
      .def("report", &ForwardPlanObject::report);
  nb::class_<BackwardPlanObject>(module, "BackwardPlan")
      .def("run", &BackwardPlanObject::run, any, any, any, any, any, any, any, nb::arg())
      .def("to_json", &BackwardPlanObject::to_json);
  module.def("plan", make_forward, any, any, any, any, nb::arg(), nb::arg(), nb::arg("out") = nb::none());
  module.def("plan_backward", make_backward, any, any, any, any, nb::arg(), any);
}

}  // namespace fourstroke::python
