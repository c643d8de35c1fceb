# The planner and the backend's host side are part of every build. The kernels need nvcc.
set(planner chips.cpp kernels.cpp plan.cpp report.cpp)
list(TRANSFORM planner PREPEND ${PROJECT_SOURCE_DIR}/src/plan/cuda/)
add_library(fourstroke_cuda OBJECT ${planner} arguments.cpp backend.cpp)
fourstroke_internal(fourstroke_cuda)
set_target_properties(fourstroke_cuda PROPERTIES UNITY_BUILD ON)
target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_cuda>)

# A target in every build, so that the linter sees it beside device.cpp.
add_library(fourstroke_cuda_absent OBJECT EXCLUDE_FROM_ALL no_device.cpp)
fourstroke_internal(fourstroke_cuda_absent)

include(nvcc.cmake)
if(NOT with_nvcc)
  target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_cuda_absent>)
  return()
endif()

add_library(fourstroke_cuda_device OBJECT device.cpp)
fourstroke_internal(fourstroke_cuda_device)
target_include_directories(fourstroke_cuda_device SYSTEM PRIVATE ${FOURSTROKE_CUDART_INCLUDE})
target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_cuda_device>)
target_link_libraries(fourstroke PRIVATE ${FOURSTROKE_CUDART} rt pthread)

# One pass of the front end gives the code for both chips, and the PTX that the driver compiles for later ones.
set(from_sm_80 "arch=compute_80,code=[sm_80,sm_90,compute_80]")
fourstroke_nvcc(prefill.cu ${from_sm_80})
fourstroke_nvcc(decode.cu ${from_sm_80})
fourstroke_nvcc(serving.cu ${from_sm_80})
fourstroke_nvcc(hopper/hopper.cu "arch=compute_90a,code=sm_90a")
