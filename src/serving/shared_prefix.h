// Attention over pages that several sequences share: the shared keys in one pass for all their queries, each
// sequence's own keys in another, then a merge.
#pragma once

#include "plan/backend.h"

namespace fourstroke::serving {

void attend_sharing_prefixes(const Problem& problem, const Operands& operands, const Backend& backend,
                             Executor& executor);

}  // namespace fourstroke::serving
