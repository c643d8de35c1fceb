#include "cuda/backend.h"

#include "cuda/arguments.h"

namespace fourstroke::cuda {
namespace {

constexpr const char* kVerification = "emulated only: compiled by nvcc, and never run on a GPU";

class CudaPlan final : public BackendPlan {
 public:
  CudaPlan(const Devices& devices, Plan plan) : devices_(devices), plan_(std::move(plan)) {}

  [[nodiscard]] std::string to_json(const Problem& problem) const override { return cuda::to_json(problem, plan_); }
  [[nodiscard]] std::string report(const Problem& problem) const override { return cuda::report(problem, plan_); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.workspace_bytes; }

  void run(const Problem& problem, const Operands& operands, std::byte* workspace,
           Executor& /*executor*/) const override {
    if (problem.on_host()) fail("q is in host memory; backend 'cuda' expects it on a CUDA device");
    Launch launch{make_params(problem, plan_, operands), plan_.tiling.width, plan_.chip.sms, operands.stream};
    if (plan_.workspace_bytes > 0) {
      launch.params.workspace =
          reinterpret_cast<float*>(workspace + -reinterpret_cast<std::uintptr_t>(workspace) % kWorkspaceAlignment);
    }
    if (plan_.schedule.tasks > 0) devices_.run(problem.device.index, plan_, launch);
  }

 private:
  const Devices& devices_;
  Plan plan_;
};

/// Without `named`, it plans for the tensors' device. Without `kernel`, the planner chooses.
Backend make_backend(const BackendInfo& info, const Devices& devices, const Chip* named, const KernelEntry* kernel) {
  const auto plan = [&devices, named, kernel](const Problem& problem, Overrides overrides, int /*workers*/) {
    if (kernel != nullptr) overrides.emplace("kernel", kernel->name);
    const Chip chip = named != nullptr    ? *named
                      : problem.on_host() ? chips().front()
                                          : devices.chip(problem.device.index);
    return std::make_unique<CudaPlan>(devices, make_plan(problem, chip, overrides));
  };
  const auto kernel_limits = [kernel](const Problem& problem) {
    const std::string reason = limits(problem);
    return reason.empty() && kernel != nullptr ? refusal(problem, *kernel, chips().front()) : reason;
  };
  const auto merge = [&devices](const Parts& parts, int device, void* stream) {
    if (const MergeParams params = make_merge_params(parts); params.rows > 0) devices.merge(device, params, stream);
  };
  const auto write_kv = [&devices](std::span<const PoolWrite> writes, const Table& slots, int device, void* stream) {
    const WriteParams params = make_write_params(writes, slots, devices.chip(device));
    if (params.owners > 0) devices.write_kv(device, params, stream);
  };
  Features features;
  for (const KernelEntry& entry : kernels()) {
    if (kernel != nullptr ? &entry == kernel : !entry.on_request) features = features | entry.features;
  }
  return {.info = info,
          .target = info.name,
          .memory = DeviceKind::cuda,
          .features = features,
          .limits = kernel_limits,
          .plan = plan,
          .merge = merge,
          .write_kv = write_kv};
}

}  // namespace

std::vector<Backend> backends(const Devices& devices) {
  std::vector<Backend> all{make_backend({"cuda", kVerification, ""}, devices, nullptr, nullptr)};
  for (const KernelEntry& entry : kernels()) {
    if (entry.on_request)
      all.push_back(make_backend({concat("cuda:", entry.name), kVerification, ""}, devices, nullptr, &entry));
  }
  return all;
}

std::span<const Backend> targets() {
  static const std::vector<Backend> all = [] {
    std::vector<Backend> list;
    for (const Chip& chip : chips()) {
      list.push_back(make_backend({chip.name, kVerification, "it is only planned for; plan without a target to run"},
                                  real_devices(), &chip, nullptr));
    }
    return list;
  }();
  return all;
}

}  // namespace fourstroke::cuda
