// The kernel table, with the features that each entry takes.
#include "plan/cuda/hopper.h"
#include "plan/cuda/plan.h"

namespace fourstroke::cuda {
namespace {

/// The narrowest that holds the problem.
const MmaShape* shape_for(Kernel kernel, const Problem& problem) {
  for (const MmaShape& shape : kMmaShapes) {
    if (shape.kernel == kernel && problem.head_dim <= shape.width && problem.v_head_dim <= shape.v_width) return &shape;
  }
  return nullptr;
}

template <Kernel kKernel>
std::string mma_limits(const Problem& problem, const Chip& /*chip*/) {
  const bool wide = shape_for(Kernel::decode, problem) == nullptr;
  if (wide == (kKernel == Kernel::latent)) return {};
  return concat("the head widths are ", problem.head_dim, " and ", problem.v_head_dim, "; expected ",
                wide ? "at most 256" : "those of absorbed MLA, above 256");
}

template <Kernel kKernel>
Tiling mma_tiling(const Problem& problem) {
  const MmaShape& shape = *shape_for(kKernel, problem);
  return {
      .width = shape.width,
      .v_width = shape.v_width,
      .block_rows = shape.rows,
      .block_keys = shape.keys,
      .heads_per_task = static_cast<int>(problem.group),
      .threads = kMmaThreads,
      .shared_bytes = shape.shared_bytes(),
      .blocks_per_sm = shape.blocks_per_sm,
      .stages = shape.slots,
      // With 16 rows, each product needs operands of its own from shared memory, whose bandwidth then sets the pace.
      .peak_share = kKernel == Kernel::prefill ? 0.65 : 0.35,
      .can_split = true};
}

template <Kernel kKernel>
constexpr KernelEntry mma_entry(const char* name) {
  using enum Feature;
  return {kKernel,
          name,
          {int8, fp8_e4m3, packed, kv_starts, block_table, causal, window, chunk, mask, softcap, alibi_slopes, sinks},
          mma_limits<kKernel>,
          mma_tiling<kKernel>};
}

}  // namespace

std::span<const KernelEntry> kernels() {
  static constexpr KernelEntry kTable[] = {
      mma_entry<Kernel::prefill>("prefill"),
      mma_entry<Kernel::decode>("decode"),
      mma_entry<Kernel::latent>("latent"),
      {Kernel::hopper, "hopper", kHopperFeatures, hopper_limits, hopper_tiling, /*on_request=*/true},
  };
  return kTable;
}

std::string refusal(const Problem& problem, const KernelEntry& entry, const Chip& chip) {
  std::string reason = entry.features.refusal(problem.features, "kernel '", entry.name, "'");
  if (!reason.empty()) return reason;
  reason = entry.limits(problem, chip);
  return reason.empty() ? reason : concat("kernel '", entry.name, "' does not take this call: ", reason);
}

std::string limits(const Problem& problem) {
  if (problem.dtype != DType::float16 && problem.dtype != DType::bfloat16) {
    return concat("q is ", name_of(problem.dtype), "; on CUDA, expected float16 or bfloat16");
  }
  const bool latent = problem.v_is_view_of_k && shape_for(Kernel::latent, problem) != nullptr;
  if (latent || shape_for(Kernel::decode, problem) != nullptr) return {};
  return concat("the head widths are ", problem.head_dim, " and ", problem.v_head_dim,
                "; on CUDA, expected at most 256, or at most 576 and 512 with v a view of k's first columns");
}

}  // namespace fourstroke::cuda
