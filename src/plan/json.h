// Writes the JSON of plans.
#pragma once

#include <cmath>
#include <iomanip>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/error.h"

namespace fourstroke {

class JsonObject {
 public:
  /// A value is a number, a bool, a string, a JsonObject or a vector of those.
  template <class Value>
  JsonObject& add(std::string_view key, const Value& value) {
    members_ += (members_.empty() ? "" : ", ") + encode(key) + ": " + encode(value);
    return *this;
  }

  [[nodiscard]] std::string text() const { return "{" + members_ + "}"; }

 private:
  static std::string encode(const JsonObject& object) { return object.text(); }

  static std::string encode(std::string_view text) {
    std::string quoted = "\"";
    for (const char c : text) {
      if (static_cast<unsigned char>(c) < ' ' || c == '"' || c == '\\') {
        quoted += concat("\\u", std::hex, std::setw(4), std::setfill('0'), int{c});
      } else {
        quoted += c;
      }
    }
    return quoted + '"';
  }

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  static std::string encode(Number number) {
    return std::isfinite(static_cast<double>(number)) ? concat(std::boolalpha, number) : "null";
  }

  template <class Value>
  static std::string encode(const std::vector<Value>& values) {
    std::string list;
    for (const Value& value : values) list += (list.empty() ? "" : ", ") + encode(value);
    return "[" + list + "]";
  }

  std::string members_;
};

}  // namespace fourstroke
