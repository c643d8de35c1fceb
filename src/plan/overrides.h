// Reads the decisions that a caller has taken out of the planner's hands.
#pragma once

#include <charconv>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/checks.h"
#include "fourstroke/attention.h"

namespace fourstroke {

inline void check_one_of(std::string_view what, std::string_view value,
                         std::initializer_list<std::string_view> choices) {
  if (std::find(choices.begin(), choices.end(), value) != choices.end()) return;
  std::string list;
  for (const std::string_view choice : choices) list.append(list.empty() ? "" : ", ").append(choice);
  fail(what, " is '", value, "'; expected one of: ", list);
}

inline void check_override_names(const Overrides& overrides, std::initializer_list<std::string_view> names) {
  for (const auto& entry : overrides) check_one_of("the decision to override", entry.first, names);
}

inline std::optional<std::string> choice_override(const Overrides& overrides, const char* name,
                                                  std::initializer_list<std::string_view> choices) {
  const auto entry = overrides.find(name);
  if (entry == overrides.end()) return std::nullopt;
  check_one_of(name, entry->second, choices);
  return entry->second;
}

inline std::optional<int64_t> integer_override(const Overrides& overrides, const char* name, int64_t least,
                                               int64_t most) {
  const auto entry = overrides.find(name);
  if (entry == overrides.end()) return std::nullopt;
  const std::string& text = entry->second;
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) fail(name, " is '", text, "'; expected an integer");
  check_between(name, value, least, most);
  return value;
}

}  // namespace fourstroke
