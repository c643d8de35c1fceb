// The table of a program's operations. This file is compiled once for each kind of vector.
#include "cpu/program/operations.h"

#include "cpu/kernels/program/functions.h"
#include "cpu/kernels/program/tables.h"

FOURSTROKE_ISA_BEGIN
namespace program {

template <Vec (*Function)(Vec)>
bool unary(const OperationArguments& arguments) {
  const auto [a, b, c, out, count, immediate, faults] = arguments;
  for (int64_t n = 0; n < count; n += kLanes) store(out + n, Function(load(a.at(n))));
  return false;
}

template <Vec (*Function)(Vec, Vec)>
bool binary(const OperationArguments& arguments) {
  const auto [a, b, c, out, count, immediate, faults] = arguments;
  FOURSTROKE_PRAGMA(GCC unroll 2)
  for (int64_t n = 0; n < count; n += kLanes) store(out + n, Function(load(a.at(n)), load(b.at(n))));
  return false;
}

/// With one operand, the immediate takes the place of the second.
template <Checked (*Function)(Ints, Ints), int Operands = 2>
bool checked(const OperationArguments& arguments) {
  const auto [a, b, c, out, count, immediate, faults] = arguments;
  Ints any{};
  FOURSTROKE_PRAGMA(GCC unroll 2)
  for (int64_t n = 0; n < count; n += kLanes) {
    const Checked result = Function(load<Ints>(a.at(n)), Operands == 2 ? load<Ints>(b.at(n)) : Ints{} + immediate);
    store(out + n, Vec(result.value));
    any |= result.fault;
  }
  if (!any_lane(any < 0)) return false;
  for (int64_t n = 0; n < count; n += kLanes) {
    store(faults + n,
          Vec(Function(load<Ints>(a.at(n)), Operands == 2 ? load<Ints>(b.at(n)) : Ints{} + immediate).fault));
  }
  return true;
}

bool where(const OperationArguments& arguments) {
  const auto [a, b, c, out, count, immediate, faults] = arguments;
  for (int64_t n = 0; n < count; n += kLanes) store(out + n, load<Ints>(a.at(n)) == 0 ? load(c.at(n)) : load(b.at(n)));
  return false;
}

bool spread(const OperationArguments& arguments) {
  const auto [a, b, c, out, count, immediate, faults] = arguments;
  for (int64_t n = 0, from = 0; n < count; ++from) {
    const auto repeated = Vec(Ints{} + read<int32_t>(a.data + from));
    for (const int64_t end = n + immediate; n < end; n += kLanes) store(out + n, repeated);
  }
  return false;
}

}  // namespace program
FOURSTROKE_ISA_END

namespace fourstroke::cpu::FOURSTROKE_ISA {
namespace program {

constexpr NamedOperation kNamed[] = {
    {"add", 2, binary<add>},
    {"subtract", 2, binary<subtract>},
    {"multiply", 2, binary<multiply>},
    {"divide", 2, binary<divide>},
    {"maximum", 2, binary<maximum>},
    {"minimum", 2, binary<minimum>},
    {"negate", 1, unary<negate>},
    {"abs", 1, unary<abs>},
    {"exp", 1, unary<exp>},
    {"log", 1, unary<log>},
    {"tanh", 1, unary<tanh>},
    {"sqrt", 1, unary<each_lane<sqrtf>>},
    {"floor", 1, unary<each_lane<floorf>>},
    {"ceil", 1, unary<each_lane<ceilf>>},
    {"trunc", 1, unary<each_lane<truncf>>},
    {"round", 1, unary<each_lane<nearbyintf>>},
    {"exp2", 1, unary<each_lane<exp2f>>},
    {"expm1", 1, unary<each_lane<expm1f>>},
    {"log2", 1, unary<each_lane<log2f>>},
    {"log10", 1, unary<each_lane<log10f>>},
    {"log1p", 1, unary<each_lane<log1pf>>},
    {"sin", 1, unary<each_lane<sinf>>},
    {"cos", 1, unary<each_lane<cosf>>},
    {"tan", 1, unary<each_lane<tanf>>},
    {"asin", 1, unary<each_lane<asinf>>},
    {"acos", 1, unary<each_lane<acosf>>},
    {"atan", 1, unary<each_lane<atanf>>},
    {"sinh", 1, unary<each_lane<sinhf>>},
    {"cosh", 1, unary<each_lane<coshf>>},
    {"erf", 1, unary<each_lane<erff>>},
    {"pow", 2, binary<each_pair<powf>>},
    {"atan2", 2, binary<each_pair<atan2f>>},
    {"fmod", 2, binary<each_pair<fmodf>>},
    {"less", 2, binary<less<Vec>>},
    {"less_equal", 2, binary<less_equal<Vec>>},
    {"equal", 2, binary<equal<Vec>>},
    {"not_equal", 2, binary<not_equal<Vec>>},
    {"int_add", 2, checked<int_add>},
    {"int_subtract", 2, checked<int_subtract>},
    {"int_multiply", 2, checked<int_multiply>},
    {"int_divide", 2, checked<int_divide>},
    {"int_abs", 1, checked<int_abs, 1>},
    {"int_maximum", 2, binary<int_maximum>},
    {"int_minimum", 2, binary<int_minimum>},
    {"int_less", 2, binary<less<Ints>>},
    {"int_less_equal", 2, binary<less_equal<Ints>>},
    {"int_equal", 2, binary<equal<Ints>>},
    {"int_not_equal", 2, binary<not_equal<Ints>>},
    {"and", 2, binary<bit_and>},
    {"or", 2, binary<bit_or>},
    {"xor", 2, binary<bit_xor>},
    {"shift_left", 2, checked<shift_left>},
    {"shift_right", 2, binary<shift_right>},
    {"to_float", 1, unary<int_to_float>},
    {"to_int", 1, checked<float_to_int, 1>},
    {"index", 1, checked<wrap_index, 1>},
    {"where", 3, where},
    {"copy", 1, unary<same>},
};

}  // namespace program

extern const Operations kOperations;
const Operations kOperations{.lanes = kLanes,
                             .named = program::kNamed,
                             .spread = program::spread,
                             .gather_words = program::gather<std::uint32_t>,
                             .gather_bfloat16 = program::gather<std::uint16_t>,
                             .scatter = program::scatter};

}  // namespace fourstroke::cpu::FOURSTROKE_ISA
