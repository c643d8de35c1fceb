// Host code: turns the plan's run-time choices into the kernel's compile-time ones.
#pragma once

#include "ascend/kernel/attention.h"
#include "ascend/kernel/combine.h"

namespace fourstroke::ascend::kernel {

/// Calls launcher.launch<Traits>().
template <class Arch, class Element, class Launcher>
void select_variant(const TilingData& tiling, const Launcher& launcher) {
  if constexpr (Arch::kHasDirectPaths) {
    if (tiling.layout.scores.memory == Memory::ub) return launcher.template launch<KernelTraits<Arch, Element, true>>();
  }
  launcher.template launch<KernelTraits<Arch, Element, false>>();
}

}  // namespace fourstroke::ascend::kernel
