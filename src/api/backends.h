// The kernel table: every backend in this build. Nothing falls back from one to another.
#pragma once

#include <span>
#include <string_view>

#include "plan/backend.h"

namespace fourstroke {

std::span<const Backend> backends();

/// Refuses by name whatever the backend has not declared.
void check_accepts(const Backend& backend, const Problem& problem);
void check_accepts_backward(const Backend& backend, const Problem& problem);
/// Any backend can be planned for; not all can run.
void check_available(const Backend& backend);

/// "auto" and "cpu" stand for the default CPU path.
const Backend& backend_named(std::string_view name);
/// The one that the options name. On a device, "auto" stands for the first that works in such memory.
const Backend& backend_for(const Options& options, Device device = {});
const Backend& backend_for_target(std::string_view target);

/// Where merge() and write_kv() expect their tensors, going by the first. So they refuse one on any other device.
inline Device host_or_cuda(const Tensor& first) {
  return first.location().kind == DeviceKind::cuda ? first.location() : Device{};
}

}  // namespace fourstroke
