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
  } else if (key == "out_format") {
    options.out_format = read_format(name, value);
  } else if (key == "dropout_p") {
    options.dropout_p = read_number(name, value);
  } else if (key == "seed") {
    options.seed = read_integer(name, value);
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

Format read_format(const char* name, nb::handle value) {
  return read_choice<Format>(name, value, {"mxfp8", "int8", "fp8_e4m3", "q8_0", "q4_0"});
}

Quantization read_quantization(const char* name, nb::handle how) {
  Quantization result{read_format(name, how[0]),
                      {},
                      read_flag("symmetric", how[2]),
                      read_choice<ScaleRule>("scale_rule", how[3], {"ceil", "floor"})};
  if (const nb::object granularity = how[1]; !granularity.is_none()) {
    result.granularity = read_choice<Granularity>("granularity", granularity, {"tensor", "head", "token", "channel"});
  }
  return result;
}

Role read_role(nb::handle value) { return read_choice<Role>("role", value, {"q", "k", "v"}); }

DType read_dtype(nb::handle value) { return read_choice<DType>("dtype", value, {"float32", "float16", "bfloat16"}); }

Options read_options(const nb::dict& keywords, Arrays& arrays) {
  Options options;
  for (const auto [name, value] : keywords) {
    if (!value.is_none()) read_option(nb::borrow<nb::str>(name).c_str(), value, options, arrays);
  }
  return options;
}

}  // namespace fourstroke::python
