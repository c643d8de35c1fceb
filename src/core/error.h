// Builds error messages from their parts, and only when there is an error.
#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "fourstroke/tensor.h"

namespace fourstroke {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class Kind = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

}  // namespace fourstroke
