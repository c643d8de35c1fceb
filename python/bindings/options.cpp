#include "options.h"

#include <nanobind/stl/string_view.h>

namespace fourstroke::python {
namespace {

[[noreturn]] void refuse(const char* name, nb::handle value, const char* expected) {
  PyErr_Clear();
  fail<TypeError>(name, " is ", std::string_view(nb::repr(value).c_str()).substr(0, 80), "; expected ", expected);
}

double read_number(const char* name, nb::handle value) {
  if (!nb::isinstance<nb::float_>(value) && nb::hasattr(value, "__dlpack__")) admit(name, value, false);
  const double number = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) refuse(name, value, "a number");
  return number;
}

/// Any integer will do, as for the frameworks' own generators. Its low 64 bits count.
std::uint64_t read_seed(const char* name, nb::handle value) {
  const std::uint64_t seed = PyLong_AsUnsignedLongLongMask(value.ptr());
  if (PyErr_Occurred() != nullptr) refuse(name, value, "an integer");
  return seed;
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

/// One keyword argument, and where it goes.
struct Keyword {
  const char* name;
  nb::handle value;
  Options& options;
  Arrays& arrays;
};

template <auto member, auto read>
void set(const Keyword& keyword) {
  keyword.options.*member = read(keyword.name, keyword.value);
}

template <auto member>
void set_tensor(const Keyword& keyword) {
  keyword.options.*member = keyword.arrays.read(keyword.name, keyword.value);
}

void set_layout(const Keyword& keyword) { keyword.options.layout = read_layout(keyword.value); }

void set_q_offset(const Keyword& keyword) {
  nb::isinstance<nb::int_>(keyword.value) ? set<&Options::q_offset, read_integer>(keyword)
                                          : set_tensor<&Options::q_offset>(keyword);
}

Window read_window(const char* name, nb::handle value) {
  const auto [left, right] = read_pair(name, value, "(left, right), with None for an open side");
  return {left, right};
}

BlockSize read_block_size(const char* name, nb::handle value) {
  const auto [rows, keys] = read_pair(name, value, "(rows, keys)");
  if (!rows || !keys) refuse(name, value, "(rows, keys)");
  return {*rows, *keys};
}

Precision read_precision(const char* name, nb::handle value) {
  return read_choice<Precision>(name, value, std::array{"exact", "fast"});
}

struct Setter {
  std::string_view name;
  void (*set)(const Keyword&);
  Belongs owner = Belongs::to_plan;
  std::optional<Tensor> Arguments::*argument = nullptr;
};

constexpr Setter kSetters[] = {
    {"layout", set_layout},
    {"scale", set<&Options::scale, read_number>},
    {"causal", set<&Options::causal, read_flag>},
    {"q_offset", set_q_offset, Belongs::to_lengths, &Arguments::q_offset},
    {"window", set<&Options::window, read_window>},
    {"keep_first", set<&Options::keep_first, read_integer>},
    {"chunk", set<&Options::chunk, read_integer>},
    {"mask", set_tensor<&Options::mask>, Belongs::to_run, &Arguments::mask},
    {"softcap", set<&Options::softcap, read_number>},
    {"alibi_slopes", set_tensor<&Options::alibi_slopes>, Belongs::to_run, &Arguments::alibi_slopes},
    {"sinks", set_tensor<&Options::sinks>, Belongs::to_run, &Arguments::sinks},
    {"kv_lens", set_tensor<&Options::kv_lens>, Belongs::to_lengths, &Arguments::kv_lens},
    {"kv_starts", set_tensor<&Options::kv_starts>, Belongs::to_lengths, &Arguments::kv_starts},
    {"cu_seqlens_q", set_tensor<&Options::cu_seqlens_q>, Belongs::to_lengths, &Arguments::cu_seqlens_q},
    {"cu_seqlens_k", set_tensor<&Options::cu_seqlens_k>, Belongs::to_lengths, &Arguments::cu_seqlens_k},
    {"block_table", set_tensor<&Options::block_table>, Belongs::to_run, &Arguments::block_table},
    {"block_mask", set_tensor<&Options::block_mask>, Belongs::to_run, &Arguments::block_mask},
    {"block_size", set<&Options::block_size, read_block_size>},
    {"indices", set_tensor<&Options::indices>, Belongs::to_run, &Arguments::indices},
    {"dropout_p", set<&Options::dropout_p, read_number>},
    {"seed", set<&Options::seed, read_seed>, Belongs::to_run},
    {"out_format", set<&Options::out_format, read_format>},
    {"backend", set<&Options::backend, read_text>},
    {"precision", set<&Options::precision, read_precision>},
    {"q_rope", set_tensor<&Options::q_rope>, Belongs::to_run, &Arguments::q_rope},
    {"k_rope", set_tensor<&Options::k_rope>, Belongs::to_run, &Arguments::k_rope},
};

const Setter& setter_named(std::string_view name) {
  if (const auto* found = std::ranges::find(kSetters, name, &Setter::name); found != std::end(kSetters)) return *found;
  std::string known;
  for (const Setter& setter : kSetters) known.append(known.empty() ? "" : ", ").append(setter.name);
  fail<TypeError>("there is no option '", name, "'; expected one of: ", known);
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

std::size_t read_place(const char* name, nb::handle value, Names choices) {
  const std::string_view text = read_text(name, value);
  if (const auto found = std::ranges::find(choices, text); found != choices.end()) return found - choices.begin();
  std::string list;
  for (const char* choice : choices) list.append(list.empty() ? "" : ", ").append(choice);
  fail(name, " is '", text, "'; expected one of: ", list);
}

Layout read_layout(nb::handle value) {
  const std::string_view name = read_text("layout", value);
  if (name == "bshd" || name == "BSND") return Layout::bshd;
  if (name == "bhsd" || name == "BNSD") return Layout::bhsd;
  if (name == "thd" || name == "TND") return Layout::thd;
  fail("layout is '", name, "'; expected bshd, bhsd or thd (or BSND, BNSD or TND)");
}

Format read_format(const char* name, nb::handle value) { return read_choice<Format>(name, value, kFormats); }

Quantization read_quantization(const char* name, nb::handle how) {
  Quantization result{read_format(name, how[0]),
                      {},
                      read_flag("symmetric", how[2]),
                      read_choice<ScaleRule>("scale_rule", how[3], std::array{"ceil", "floor"})};
  if (const nb::object granularity = how[1]; !granularity.is_none()) {
    result.granularity =
        read_choice<Granularity>("granularity", granularity, std::array{"tensor", "head", "token", "channel"});
  }
  return result;
}

Role read_role(nb::handle value) { return read_choice<Role>("role", value, kRoles); }

DType read_dtype(nb::handle value) {
  return read_choice<DType>("dtype", value, std::array{"float32", "float16", "bfloat16"});
}

Options read_options(const nb::dict& keywords, Arrays& arrays) {
  Options options;
  for (const auto [name, value] : keywords) {
    const Setter& setter = setter_named(read_text("an option's name", name));
    if (!value.is_none()) setter.set({setter.name.data(), value, options, arrays});
  }
  return options;
}

Belongs belongs(nb::handle name) { return setter_named(read_text("an option's name", name)).owner; }

void read_arguments(const nb::dict& keywords, Arrays& arrays, Arguments& arguments) {
  for (const auto [name, value] : keywords) {
    const Setter& setter = setter_named(read_text("an option's name", name));
    if (setter.argument != nullptr) {
      arguments.*setter.argument = arrays.read(setter.name.data(), value);
    } else {
      arguments.seed = read_seed("seed", value);
    }
  }
}

}  // namespace fourstroke::python
