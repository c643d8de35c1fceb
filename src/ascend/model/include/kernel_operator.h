// Takes the place of CANN's header, so that Ascend C source compiles for the host and runs on the model.
//
// The names and signatures are those of the public API, cut down to what the kernels use. A parameter that the model
// would ignore is left out, so that using it fails to compile. Each call has one more, defaulted argument: its line.
#pragma once

#include "ascend/model/api/copy.h"
#include "ascend/model/api/cube.h"
#include "ascend/model/api/sync.h"
#include "ascend/model/api/tensor.h"
#include "ascend/model/api/vector.h"

// NOLINTBEGIN(readability-identifier-naming)
#define __aicore__
#define __global__
#define __gm__
#define __mix__(cube_cores, vector_cores)
#define __vector__
// NOLINTEND(readability-identifier-naming)

#define GM_ADDR uint8_t*
#define ASCEND_IS_AIC (::fourstroke::ascend::model::on_cube_core())
#define ASCEND_IS_AIV (!::fourstroke::ascend::model::on_cube_core())
