// The kernel's source, compiled for the host against the model's API.
#include "ascend/kernel/variants.h"
#include "ascend/simulation/simulation.h"

namespace fourstroke::ascend::model {
namespace {

struct Collector {
  Kernels& kernels;

  template <class Traits>
  void launch() const {
    kernels = {kernel::prepare<typename Traits::Arch>, kernel::attention<Traits>,
               kernel::combine<typename Traits::Arch>};
  }
};

}  // namespace

Kernels kernels_for(const KernelPlan& plan) {
  Kernels kernels;
  if (plan.chip.generation == Generation::a2) {
    kernel::select_variant<kernel::Arch2201>(plan.tiling, Collector{kernels});
  } else {
    kernel::select_variant<kernel::Arch3510>(plan.tiling, Collector{kernels});
  }
  return kernels;
}

}  // namespace fourstroke::ascend::model
