// The kernel's source, compiled for the host against the model's API.
#include "ascend/kernel/variants.h"
#include "ascend/model/simulation.h"

namespace fourstroke::ascend::model {
namespace {

struct Collector {
  Kernels& kernels;

  template <class Traits>
  void launch() const {
    kernels.attention = [](const TilingData& tiling, const DeviceTensors& at) {
      kernel::attention<Traits>(at.q, at.k, at.v, at.sequences, at.pages, at.block_mask, at.scales, at.out,
                                at.out_scales, at.lse, at.workspace, tiling);
    };
    kernels.combine = [](const TilingData& tiling, const DeviceTensors& at) {
      kernel::combine<typename Traits::Arch>(at.sequences, at.out, at.out_scales, at.lse, at.workspace, tiling);
    };
  }
};

template <class Arch>
Kernels kernels_of(const KernelPlan& plan) {
  Kernels kernels;
  if (plan.workload.dtype == DType::float16) {
    kernel::select_variant<Arch, half>(plan.tiling, Collector{kernels});
  } else {
    kernel::select_variant<Arch, bfloat16_t>(plan.tiling, Collector{kernels});
  }
  return kernels;
}

}  // namespace

Kernels kernels_for(const KernelPlan& plan) {
  return plan.chip.generation == Generation::a2 ? kernels_of<kernel::Arch2201>(plan)
                                                : kernels_of<kernel::Arch3510>(plan);
}

}  // namespace fourstroke::ascend::model
