#include "api/backends.h"

#include "ascend/backend.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "reference/reference.h"

namespace fourstroke {
namespace {

/// The CPU's paths come first, in the order of cpu::isas().
std::vector<Backend> make_table() {
  std::vector<Backend> table;
  for (const cpu::Isa& isa : cpu::isas()) table.push_back(cpu::backend(isa));
  table.push_back(reference::backend());
  for (Backend& backend : cuda::backends()) table.push_back(std::move(backend));
  for (Backend& backend : ascend::backends()) table.push_back(std::move(backend));
  return table;
}

template <class NameOf>
const Backend& find(const char* what, std::string_view wanted, const char* default_name, NameOf name_of,
                    std::span<const Backend> more = {}) {
  if (wanted == default_name || wanted == "cpu") return backends()[&cpu::default_isa() - cpu::isas().data()];
  std::string names = default_name;
  for (const std::span<const Backend> list : {backends(), more}) {
    for (const Backend& backend : list) {
      if (name_of(backend) == wanted) return backend;
      names.append(", ").append(name_of(backend));
    }
  }
  fail(what, " is '", wanted, "'; expected one of: ", names);
}

void check_pass(const Backend& backend, const Problem& problem, Features declared, const char* pass) {
  // Tensors on the host may describe a call on any chip.
  if (!problem.on_host() && problem.device.kind != backend.memory) {
    fail("q is ", problem.device, "; backend '", backend.info.name, "' expects it ", Device{backend.memory});
  }
  std::string reason = declared.refusal(problem.features, pass, "backend '", backend.info.name, "'");
  if (reason.empty() && backend.limits) reason = backend.limits(problem);
  if (reason.empty()) return;
  const bool by_type = problem.dtype == DType::float64 || problem.features.has(Feature::mixed_types);
  by_type ? fail<TypeError>(reason) : fail(reason);
}

}  // namespace

std::span<const Backend> backends() {
  // Never destroyed: during exit, another thread may still be making a call.
  static const std::vector<Backend>& table = *new std::vector<Backend>(make_table());
  return table;
}

void check_accepts(const Backend& backend, const Problem& problem) {
  check_pass(backend, problem, backend.features, "");
}

void check_accepts_backward(const Backend& backend, const Problem& problem) {
  if (!backend.plan_backward) fail("backend '", backend.info.name, "' has no backward pass");
  check_pass(backend, problem, backend.backward_features, "the backward pass of ");
}

void check_available(const Backend& backend) {
  if (!backend.info.unavailable.empty())
    fail("backend '", backend.info.name, "' cannot run here: ", backend.info.unavailable);
}

const Backend& backend_named(std::string_view name) {
  return find("backend", name, "auto", [](const Backend& backend) { return backend.info.name; });
}

const Backend& backend_for(const Options& options, Device device) {
  if (device.kind == DeviceKind::cpu || options.backend != "auto") return backend_named(options.backend);
  for (const Backend& backend : backends()) {
    if (backend.memory == device.kind) return backend;
  }
  fail("q is ", device, "; no backend in this build works in that memory");
}

const Backend& backend_for_target(std::string_view target) {
  return find(
      "target", target, "cpu", [](const Backend& backend) { return backend.target; }, cuda::targets());
}

Info info() {
  Info result{FOURSTROKE_VERSION, cpu::default_isa().name, get_num_threads(), {}};
  for (const Backend& backend : backends()) {
    BackendInfo& entry = result.backends.emplace_back(backend.info);
    if (backend.memory == DeviceKind::cuda) entry.unavailable = cuda::real_devices().unavailable();
    if (backend.why_unavailable) entry.unavailable = backend.why_unavailable();
  }
  return result;
}

}  // namespace fourstroke
