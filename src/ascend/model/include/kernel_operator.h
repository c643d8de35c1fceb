// Takes the place of CANN's header, so that Ascend C source compiles for the host and runs on the model.
//
// The names and signatures are those of the public API. A call or a parameter that the model would ignore is left out,
// so that using it fails to compile. Each call has one more, defaulted argument: its line.
#pragma once

#include "ascend/model/api/copy.h"
#include "ascend/model/api/cube.h"
#include "ascend/model/api/queue.h"
#include "ascend/model/api/reduce.h"
#include "ascend/model/api/vector.h"

#if !defined(__NPU_ARCH__) || __NPU_ARCH__ == 3510
#include "ascend/model/api/arch3510.h"
#endif

#define FOURSTROKE_MODEL 1

// NOLINTBEGIN(readability-identifier-naming)

// `fourstroke check` reads these to learn what kind of kernel a launch starts, and then takes them out itself.
#ifndef FOURSTROKE_KEEPS_KERNEL_KINDS
#define __global__
#define __mix__(cube_cores, vector_cores)
#define __vector__
#define __cube__
#define KERNEL_TASK_TYPE_DEFAULT(kind)
#endif

#define __aicore__
#define __host_aicore__
#define __host__
#define __gm__
#define __ubuf__
#define __schedmode__(mode)
#define g_coreType (::fourstroke::ascend::model::identity().is_cube ? AscendC::AIC : AscendC::AIV)

namespace AscendC {
inline constexpr int32_t AIC = 1, AIV = 2;
}

// NOLINTEND(readability-identifier-naming)

#define GM_ADDR uint8_t*
#define ASCEND_IS_AIC (::fourstroke::ascend::model::identity().is_cube)
#define ASCEND_IS_AIV (!ASCEND_IS_AIC)
#define ASCEND_IS_NOT_AIC ASCEND_IS_AIV
#define ASCEND_IS_NOT_AIV ASCEND_IS_AIC
