// A validated and planned call. attention(), Plan and the Python module are all thin layers over it.
#pragma once

#include <span>

#include "plan/backend.h"

namespace fourstroke {

Executor& executor_of(const Options& options);

class Call {
 public:
  Call(Problem problem, const Backend& backend, Executor& executor, const Overrides& overrides = {});
  Call(const Operand& q, const Operand& k, const Operand& v, const Options& options);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const BackendPlan& plan() const { return *plan_; }

  void run(const Operands& operands, std::span<std::byte> workspace) const;
  /// With a workspace that the calling thread keeps for its next call.
  void run(const Operands& operands) const;

 private:
  Problem problem_;
  const Backend& backend_;
  Executor& executor_;
  std::unique_ptr<BackendPlan> plan_;
};

}  // namespace fourstroke
