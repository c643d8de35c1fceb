// The arguments of one call, with the memory that they view.
#pragma once

#include "core/problem.h"
#include "support/scenario.h"

namespace fourstroke::test {

struct Inputs {
  Array q, k, v;
  Options options{};
  std::uint64_t scramble = 0;  ///< For the strides of the outputs.
  std::vector<Array> held{};

  /// Keeps an option's array alive.
  Tensor hold(const Array& array) { return held.emplace_back(array); }
  [[nodiscard]] Problem problem() const { return make_problem(q, k, v, options); }
};

Inputs make_inputs(const Scenario& scenario, const Storage& storage = {});

}  // namespace fourstroke::test
