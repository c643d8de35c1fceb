// The structs of c.h as those of the C++ API. Like every client, this folder includes only public headers.
#pragma once

#include <cstddef>
#include <cstring>
#include <string>

#include "fourstroke/c.h"
#include "fourstroke/fourstroke.h"

namespace fourstroke::c {

/// Refuses anything but 0 in a place that this library gives no meaning yet.
void check_reserved(const char* name, std::int32_t reserved);

/// A copy of the caller's struct, whichever version of the header it was compiled with. `kLeast` is the size of its
/// first version: a struct that gains a field must pass its old size from then on.
template <class Struct, std::size_t kLeast = sizeof(Struct)>
Struct read_struct(const char* name, const Struct* given) {
  constexpr std::size_t kMost = 4096;  // A larger size was never set.
  if (given == nullptr) throw Error(std::string(name) + " is NULL");
  if (given->size < kLeast || given->size > kMost) {
    throw Error(std::string(name) + ".size is " + std::to_string(given->size) +
                "; expected the size of the struct, at least " + std::to_string(kLeast));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  for (std::size_t n = sizeof(Struct); n < given->size; ++n) check_reserved(name, bytes[n]);
  Struct copy{};
  std::memcpy(&copy, given, std::min(given->size, sizeof copy));
  return copy;
}

/// An absent struct is one of zeros.
template <class Struct>
Struct read_optional_struct(const char* name, const Struct* given) {
  return given != nullptr ? read_struct(name, given) : Struct{};
}

/// Its first version ended before `mods`.
inline fourstroke_inputs read_inputs(const fourstroke_inputs* given) {
  return read_struct<fourstroke_inputs, offsetof(fourstroke_inputs, mods)>("inputs", given);
}

Layout read_layout(std::int32_t layout);
MutableTensor read_tensor(const char* name, const fourstroke_tensor* tensor);
std::optional<MutableTensor> read_optional_tensor(const char* name, const fourstroke_tensor* tensor);
Operand read_operand(const char* name, const fourstroke_tensor* tensor, const fourstroke_quantization* how, Role role,
                     Layout layout);

struct Operands {
  Operand q, k, v;
};
Operands read_operands(const fourstroke_inputs& inputs, Layout layout);

/// Its tensors have no memory, except for lengths on the host: so the plan can keep none of the caller's pointers.
Options read_options(const fourstroke_description& description, const fourstroke_inputs& inputs);
Arguments read_arguments(const fourstroke_arguments& arguments, const fourstroke_inputs& inputs);

}  // namespace fourstroke::c
