// The method's checklists. Each item says what it rests on: the plan, the way the kernel is written, or a simulation.
#pragma once

#include "plan/ascend/limits.h"

namespace fourstroke::ascend {

/// The last five are what a simulation can show.
enum class Basis : uint8_t { computed, construction, ordering, barriers, valid_calls, all_written, accuracy };

/// What a simulation has found. Only a whole one, with values, can show an item; any can refute one.
struct Evidence {
  bool whole = false;
  std::vector<Basis> refuted{};
};

struct Check {
  const char* id;
  const char* title;
  Basis basis;
  bool ok;  ///< Nothing speaks against it.
  std::string detail;
  bool shown = false;

  [[nodiscard]] bool needs_run() const { return basis > Basis::construction && !shown; }
  /// "computed", "by construction", "shown by simulation", or "not yet shown".
  [[nodiscard]] const char* basis_text() const;
};

std::vector<Check> run_checklist(const KernelPlan& plan, const std::vector<Limit>& limits,
                                 const Evidence& evidence = {});

/// I5 and O16, which speak of quantization.
Check scale_axes(const KernelPlan& plan, const char* id);
Check sub_loop(const KernelPlan& plan);

/// M1 to M6 for a latent V, Q1 to Q5 for quantized tensors, and S1 to S5 for a window or a block mask.
std::vector<Check> variant_checks(const KernelPlan& plan);

/// Such as "C1(j), V1(j), C2(j-2), V2(j-2)".
std::string stroke_order(const Schedule& schedule);

/// Of a task. With only one, a run can show nothing about what passes from tile to tile.
uint64_t most_tiles(const KernelPlan& plan);

/// One as each core leaves each kernel.
uint64_t planned_barriers(const TilingData& tiling);

}  // namespace fourstroke::ascend
