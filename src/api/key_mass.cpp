#include "fourstroke/key_mass.h"

#include "api/backends.h"
#include "api/call.h"

namespace fourstroke {
namespace {

/// An attention call in which k stands in for v, so that everything is validated as usual.
Problem key_mass_problem(const Operand& q, const Operand& k, const Options& options, Operands& operands) {
  if (options.dropout_p != 0) fail("key_mass does not take dropout_p");
  if (options.out_format || options.out_dtype) fail("key_mass does not take out_format or out_dtype; it gives float32");
  operands.q = input_view("q", q, options.layout);
  operands.k = operands.v = input_view("k", k, kv_layout(options));
  check_role("q", q, Role::q);
  check_role("k", k, Role::k);
  return make_problem(operands.q, operands.k, operands.v, value_type(q), options, {});
}

Shape mass_shape(const Problem& problem) { return {problem.batch(), problem.heads, problem.kv_capacity}; }

}  // namespace

MutableTensor describe_key_mass(const Operand& q, const Operand& k, const Options& options) {
  Operands unused;
  return placeholder(mass_shape(key_mass_problem(q, k, options, unused)), DType::float32);
}

void key_mass(const Operand& q, const Operand& k, const MutableTensor& mass, const Options& options) {
  Operands operands;
  const Problem problem = key_mass_problem(q, k, options, operands);
  const Backend& backend = backend_named(options.backend);
  if (!backend.key_mass) fail("backend '", backend.info.name, "' has no key_mass");
  check_accepts(backend, problem);
  check_available(backend);
  check_readable("q", q);
  check_readable("k", k);
  const Arguments arguments = arguments_of(options);
  operands.tables = bind_tables(problem, arguments);

  check_dtype("mass", mass, DType::float32);
  const MutableTable sums = writable(exact_view("mass", mass, mass_shape(problem)));
  check_writable("mass", mass);
  const auto apart = [&](const char* name, const Tensor& input) { check_apart("mass", mass, name, input); };
  for_each_array(q, [&](const Tensor& array) { apart("q", array); });
  for_each_array(k, [&](const Tensor& array) { apart("k", array); });
  for_each_argument(arguments, apart);

  for (int64_t row = 0; row < problem.batch() * problem.heads; ++row) {
    for (int64_t key = 0; key < problem.kv_capacity; ++key) {
      write(sums.at(row / problem.heads, row % problem.heads, key), 0.0F);
    }
  }
  backend.key_mass(problem, operands, sums, executor_of(options));
}

}  // namespace fourstroke
