// Takes the place of CANN's header, so that Ascend C source compiles for the host and runs on the model.
//
// The names and signatures are those of the public API. A call or a parameter that the model would ignore is left out,
// so that using it fails to compile. Each call has one more, defaulted argument: its line.
#pragma once

#include "ascend/model/api/copy.h"
#include "ascend/model/api/cube.h"
#include "ascend/model/api/launch.h"
#include "ascend/model/api/queue.h"
#include "ascend/model/api/reduce.h"
#include "ascend/model/api/vector.h"

#if !defined(__NPU_ARCH__) || __NPU_ARCH__ == 3510
#include "ascend/model/api/arch3510.h"
#endif

#ifdef FOURSTROKE_CHECK
#include "ascend/model/api/builtins.h"
#ifdef NO_OVERLAP_IN_MULTI_REPEAT
#pragma fourstroke repeats_apart
#endif
#endif

// NOLINTBEGIN(readability-identifier-naming)

#define g_coreType (::fourstroke::ascend::model::identity().is_cube ? AscendC::AIC : AscendC::AIV)

namespace AscendC {
inline constexpr int32_t MIX = 0, AIC = 1, AIV = 2;
}

// NOLINTEND(readability-identifier-naming)

#define GM_ADDR uint8_t*
#define ASCEND_IS_AIC (::fourstroke::ascend::model::identity().is_cube)
#define ASCEND_IS_AIV (!ASCEND_IS_AIC)
#define ASCEND_IS_NOT_AIC ASCEND_IS_AIV
#define ASCEND_IS_NOT_AIV ASCEND_IS_AIC
