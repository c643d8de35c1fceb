// Host code: turns the plan's run-time choices into the kernel's compile-time ones.
#pragma once

#include "ascend/kernel/attention.h"
#include "ascend/kernel/combine.h"
#include "ascend/kernel/prepare.h"

namespace fourstroke::ascend::kernel {

template <class Arch, class Element, class Launcher>
void select_for_type(const TilingData& tiling, const Launcher& launcher) {
  constexpr bool kDirect = Arch::kHasDirectPaths;
  if (tiling.numbers == Numbers::antiquant)
    return launcher.template launch<KernelTraits<Arch, Element, kDirect, Numbers::antiquant>>();
  if constexpr (kDirect) {
    if (tiling.layout.scores.memory == Memory::ub) return launcher.template launch<KernelTraits<Arch, Element, true>>();
  }
  launcher.template launch<KernelTraits<Arch, Element, false>>();
}

/// Calls launcher.launch<Traits>().
template <class Arch, class Launcher>
void select_variant(const TilingData& tiling, const Launcher& launcher) {
  if (tiling.numbers == Numbers::int8)
    return launcher.template launch<KernelTraits<Arch, int8_t, Arch::kHasDirectPaths, Numbers::int8>>();
  if constexpr (Arch::kHasMx) {
    if (tiling.numbers == Numbers::mxfp8)
      return launcher.template launch<KernelTraits<Arch, typename Arch::Fp8, true, Numbers::mxfp8>>();
  }
  tiling.bfloat16 ? select_for_type<Arch, bfloat16_t>(tiling, launcher) : select_for_type<Arch, half>(tiling, launcher);
}

}  // namespace fourstroke::ascend::kernel
