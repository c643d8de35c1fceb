#include "ascend/model/program.h"

#include <string_view>

#include "core/error.h"

namespace fourstroke::ascend::model {

const char* name_of(Pipe pipe) {
  return std::array{"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "ALL"}.at(static_cast<size_t>(pipe));
}

std::string name_of(Site site) {
  const std::string_view path = site.file;
  return site.line == 0 ? std::string(path) : concat(path.substr(path.find_last_of('/') + 1), ":", site.line);
}

std::string name_of(const Signal& signal) {
  if (signal.mode == Signal::kEvent)
    return concat("event ", name_of(signal.from), "_", name_of(signal.to), " ", signal.id);
  if (signal.mode == Signal::kAnyMode) return concat("flag ", signal.id);
  return concat("flag ", signal.id, " of mode ", int{signal.mode});
}

std::string core_name(uint32_t group, int core) {
  return core == kCube ? concat("AIC ", group) : concat("AIV ", group, ".", core - 1);
}

}  // namespace fourstroke::ascend::model
