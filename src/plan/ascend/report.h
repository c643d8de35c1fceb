// A plan for people, as the method's design report, and for programs.
#pragma once

#include "plan/ascend/checklist.h"
#include "plan/json.h"

namespace fourstroke::ascend {

inline constexpr const char* kVerification =
    "run only on a model of the AI core; it has met neither the vendor's compiler nor an NPU";

std::string design_report(const KernelPlan& plan, const Evidence& evidence = {});
JsonObject to_json(const KernelPlan& plan, const Evidence& evidence = {});

}  // namespace fourstroke::ascend
