// The backend "ascend": the kernel on an NPU, through the driver library.
#pragma once

#include "plan/backend.h"

namespace fourstroke::ascend {

Backend npu_backend();

}  // namespace fourstroke::ascend
