// What `fourstroke simulate`, `plan --tune` and `export` do, for the Python module. Like planning, these read no value
// of q, k or v.
#pragma once

#include <filesystem>

#include "fourstroke/attention.h"

namespace fourstroke::tools {

struct AscendCall {
  Operand q, k, v;
  Options options;
  std::string target;
  Overrides overrides;
};

/// Both return JSON. Left to itself, the first computes values for a problem that takes only seconds with them.
std::string simulate(const AscendCall& call, std::optional<bool> with_values, bool with_timeline);
std::string tune(const AscendCall& call);
/// Writes problem.h, kernel.asc and data/ into a folder that exists: the files of an exported project that depend on
/// the call.
void export_problem(const AscendCall& call, const std::filesystem::path& folder, double estimated_us);

}  // namespace fourstroke::tools
