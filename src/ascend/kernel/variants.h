// Host code: turns the plan's run-time choices into the kernel's compile-time ones.
#pragma once

#include "ascend/kernel/attention.h"
#include "ascend/kernel/combine.h"

namespace fourstroke::ascend::kernel {

/// Calls launcher.launch<Traits>().
template <class Arch, class Element, class Launcher>
void select_variant(const TilingData& tiling, const Launcher& launcher) {
  constexpr bool kDirect = Arch::kHasDirectPaths;
  if (tiling.numbers == Numbers::antiquant)
    return launcher.template launch<KernelTraits<Arch, Element, kDirect, Numbers::antiquant>>();
  if (tiling.numbers == Numbers::int8)
    return launcher.template launch<KernelTraits<Arch, int8_t, kDirect, Numbers::int8>>();
  if constexpr (Arch::kHasMx) {
    if (tiling.numbers == Numbers::mxfp8)
      return launcher.template launch<KernelTraits<Arch, typename Arch::Fp8, true, Numbers::mxfp8>>();
  }
  if constexpr (kDirect) {
    if (tiling.layout.scores.memory == Memory::ub) return launcher.template launch<KernelTraits<Arch, Element, true>>();
  }
  launcher.template launch<KernelTraits<Arch, Element, false>>();
}

}  // namespace fourstroke::ascend::kernel
