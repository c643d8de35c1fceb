#include "ascend/model/simulation.h"

namespace fourstroke::ascend::model {
namespace {

std::vector<Label> labels_of(const BufferLayout& layout, std::span<const NamedBuffer> buffers) {
  std::vector<Label> labels;
  for (const auto& [name, field] : buffers) {
    if ((layout.*field).slots > 0) labels.push_back({name, layout.*field});
  }
  return labels;
}

class ModelRuntime final : public Runtime {
 public:
  ModelRuntime(Device& device, const Kernels& kernels) : device_(device), kernels_(kernels) {}

  uint8_t* upload(const char* name, std::vector<uint8_t> bytes) override {
    return device_.upload(name, std::move(bytes));
  }

  uint8_t* allocate(const char* name, uint64_t bytes) override { return device_.allocate(name, bytes); }

  void launch(const KernelPlan& plan, const DeviceTensors& tensors) override {
    const TilingData& tiling = plan.tiling;
    const std::vector<Label> labels = labels_of(tiling.layout, attention_buffers());
    device_.storage_at(tensors.workspace)->labels = labels;
    device_.launch({tiling.cores, true, labels}, [&] { kernels_.attention(tiling, tensors); });
    if (tiling.kv_splits == 1) return;
    device_.launch({tiling.cores, false, labels_of(tiling.layout, combine_buffers())},
                   [&] { kernels_.combine(tiling, tensors); });
  }

  std::vector<uint8_t> download(const uint8_t* allocation, uint64_t /*bytes*/) override {
    return device_.download(allocation);
  }

 private:
  Device& device_;
  const Kernels& kernels_;
};

}  // namespace

Simulation simulate(const KernelPlan& plan, const Problem& problem, const Operands& operands, const Kernels& kernels,
                    const Interceptor& interceptor) {
  Device device(plan.chip);
  device.intercept(interceptor);
  ModelRuntime runtime(device, kernels);
  Results results = execute(runtime, plan, problem, operands);
  return {std::move(results), device.hazards(), device.statistics()};
}

}  // namespace fourstroke::ascend::model
