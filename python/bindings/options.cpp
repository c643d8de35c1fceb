#include "options.h"

#include <nanobind/stl/string_view.h>

namespace fourstroke::python {
namespace {

[[noreturn]] void refuse(const char* name, nb::handle value, const char* expected) {
  PyErr_Clear();
  fail<TypeError>(name, " is ", std::string_view(nb::repr(value).c_str()).substr(0, 80), "; expected ", expected);
}

double read_number(const char* name, nb::handle value) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) refuse(name, value, "a number");
  return number;
}

std::array<std::optional<int64_t>, 2> read_pair(const char* name, nb::handle value, const char* expected) {
  if ((!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) || nb::len(value) != 2) {
    refuse(name, value, expected);
  }
  const auto side = [&](int index) {
    const nb::object item = value[index];
    return item.is_none() ? std::nullopt : std::optional(read_integer(name, item));
  };
  return {side(0), side(1)};
}

constexpr std::pair<std::string_view, std::optional<Tensor> Options::*> kTensorOptions[] = {
    {"mask", &Options::mask},
    {"alibi_slopes", &Options::alibi_slopes},
    {"sinks", &Options::sinks},
    {"kv_lens", &Options::kv_lens},
    {"kv_starts", &Options::kv_starts},
    {"cu_seqlens_q", &Options::cu_seqlens_q},
    {"cu_seqlens_k", &Options::cu_seqlens_k},
    {"block_table", &Options::block_table},
    {"block_mask", &Options::block_mask},
    {"indices", &Options::indices},
};

void read_option(const char* name, nb::handle value, Options& options, Arrays& arrays) {
  const std::string_view key = name;
  if (key == "layout") {
    options.layout = read_layout(value);
  } else if (key == "causal") {
    options.causal = read_flag(name, value);
  } else if (key == "backend") {
    options.backend = read_text(name, value);
  } else if (key == "keep_first") {
    options.keep_first = read_integer(name, value);
  } else if (key == "scale") {
    options.scale = read_number(name, value);
  } else if (key == "softcap") {
    options.softcap = read_number(name, value);
  } else if (key == "chunk") {
    options.chunk = read_integer(name, value);
  } else if (key == "q_offset" && nb::isinstance<nb::int_>(value)) {
    options.q_offset = read_integer(name, value);
  } else if (key == "q_offset") {
    options.q_offset = arrays.read(name, value);
  } else if (key == "window") {
    const auto [left, right] = read_pair(name, value, "(left, right), with None for an open side");
    options.window = {left, right};
  } else if (key == "block_size") {
    const auto [rows, keys] = read_pair(name, value, "(rows, keys)");
    if (!rows || !keys) refuse(name, value, "(rows, keys)");
    options.block_size = {*rows, *keys};
  } else {
    const auto* entry = std::find_if(std::begin(kTensorOptions), std::end(kTensorOptions),
                                     [&](const auto& candidate) { return candidate.first == key; });
    if (entry == std::end(kTensorOptions)) fail<TypeError>("there is no option '", key, "'");
    options.*entry->second = arrays.read(name, value);
  }
}

}  // namespace

int64_t read_integer(const char* name, nb::handle value) {
  const int64_t number = PyLong_AsLongLong(value.ptr());
  if (PyErr_Occurred() != nullptr) refuse(name, value, "an integer of at most 64 bits");
  return number;
}

bool read_flag(const char* name, nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0 || nb::isinstance<nb::str>(value)) refuse(name, value, "True or False");
  return truth != 0;
}

std::string_view read_text(const char* name, nb::handle value) {
  std::string_view text;
  if (!nb::try_cast(value, text)) refuse(name, value, "a string");
  return text;
}

Layout read_layout(nb::handle value) {
  const std::string_view name = read_text("layout", value);
  if (name == "bshd" || name == "BSND") return Layout::bshd;
  if (name == "bhsd" || name == "BNSD") return Layout::bhsd;
  if (name == "thd" || name == "TND") return Layout::thd;
  fail("layout is '", name, "'; expected bshd, bhsd or thd (or BSND, BNSD or TND)");
}

Options read_options(const nb::dict& keywords, Arrays& arrays) {
  Options options;
  for (const auto [name, value] : keywords) {
    if (!value.is_none()) read_option(nb::borrow<nb::str>(name).c_str(), value, options, arrays);
  }
  return options;
}

}  // namespace fourstroke::python
