// Plays the programs of one core group on its asynchronous pipes.
#pragma once

#include "ascend/model/hazard.h"
#include "ascend/model/program.h"

namespace fourstroke::ascend::model {

/// Accesses are judged by what synchronization guarantees, so a race is found in whatever order they are played. If
/// the read happens to come first, it shows as one of unwritten memory. False after a deadlock.
bool play(const GroupProgram& programs, uint32_t launch, uint32_t group, HazardLog& log);

}  // namespace fourstroke::ascend::model
