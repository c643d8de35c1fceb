// What the model's backends and the NPU's have in common.
#pragma once

#include "plan/ascend/report.h"
#include "plan/backend.h"

namespace fourstroke::ascend {

class AscendPlan : public BackendPlan {
 public:
  explicit AscendPlan(KernelPlan plan) : plan_(std::move(plan)) {}

  [[nodiscard]] std::string to_json(const Problem& /*problem*/) const final { return ascend::to_json(plan_).text(); }
  [[nodiscard]] std::string report(const Problem& /*problem*/) const final { return design_report(plan_); }

 protected:
  [[nodiscard]] const KernelPlan& kernel_plan() const { return plan_; }

 private:
  KernelPlan plan_;
};

}  // namespace fourstroke::ascend
