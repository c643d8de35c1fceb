// The files of an exported project that depend on its problem. The others are copies of ascend/project and of the
// sources.
#pragma once

#include <filesystem>

#include "core/tables.h"
#include "plan/ascend/planner.h"

namespace fourstroke::ascend {

/// Writes problem.h, kernel.asc, and in data/ seeded inputs with their float64 results.
void export_problem(const Problem& problem, const Tables& tables, const KernelPlan& plan, double estimated_us,
                    const std::filesystem::path& folder);

}  // namespace fourstroke::ascend
