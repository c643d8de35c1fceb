// The backend "ascend": the kernel on an NPU, through ACL. Built only with FOURSTROKE_ASCEND_CHIP.
#pragma once

#include "plan/backend.h"

namespace fourstroke::ascend {

Backend npu_backend();

}  // namespace fourstroke::ascend
