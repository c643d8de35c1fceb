# The planner and the model are part of every build. The kernel's own build needs CANN: see npu.cmake.
add_library(fourstroke_ascend OBJECT
  ../api/ascend_trial.cpp
  ../plan/ascend/checklist.cpp
  ../plan/ascend/design.cpp
  ../plan/ascend/layout.cpp
  ../plan/ascend/limits.cpp
  ../plan/ascend/planner.cpp
  ../plan/ascend/report.cpp
  ../plan/ascend/roofline.cpp
  backend.cpp
  host/runtime.cpp
  model/api/copy.cpp
  model/api/cube.cpp
  model/api/sync.cpp
  model/api/vector.cpp
  model/device.cpp
  model/flags.cpp
  model/hazard.cpp
  model/kernels.cpp
  model/program.cpp
  model/recorder.cpp
  model/scheduler.cpp
  model/shadow.cpp
  model/simulation.cpp)
fourstroke_internal(fourstroke_ascend)
target_include_directories(fourstroke_ascend PRIVATE model/include)
target_compile_options(fourstroke_ascend PRIVATE -fopenmp-simd)
# Only the model's arithmetic and its history of accesses repay the optimizer's time.
set_source_files_properties(
  ../plan/ascend/checklist.cpp ../plan/ascend/limits.cpp ../plan/ascend/report.cpp model/kernels.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_ascend>)

set(FOURSTROKE_ASCEND_CHIP "" CACHE STRING "Build the kernel with CANN for this NPU: 910b2, 950pr or 950dt")
if(FOURSTROKE_ASCEND_CHIP)
  include(npu.cmake)
endif()
