set(FOURSTROKE_ASCEND_CHIP "" CACHE STRING "Build the kernel with CANN for this NPU, such as 910b4 or 950pr")

# A target in every build, so that the linter sees it beside backend.cpp.
add_library(fourstroke_ascend_absent OBJECT EXCLUDE_FROM_ALL no_ascend.cpp)
fourstroke_internal(fourstroke_ascend_absent)
if(NOT FOURSTROKE_ASCEND)
  if(FOURSTROKE_ASCEND_CHIP)
    message(FATAL_ERROR "FOURSTROKE_ASCEND_CHIP is '${FOURSTROKE_ASCEND_CHIP}', but FOURSTROKE_ASCEND is off")
  endif()
  target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_ascend_absent>)
  return()
endif()

# The planner, the model and the tools need nothing but a C++ compiler. The kernel's own build needs CANN: see driver/.
file(GLOB planner CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/plan/ascend/*.cpp)
file(GLOB tools CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/tools/*.cpp)
file(GLOB host CONFIGURE_DEPENDS backend.cpp host/*.cpp simulation/*.cpp)
list(FILTER host EXCLUDE REGEX "/kernels.cpp$")
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux") # CANN exists for no other.
  list(FILTER host EXCLUDE REGEX "/npu.cpp$")
endif()
add_subdirectory(model)

add_library(fourstroke_ascend OBJECT ${planner} ${host} ${tools} simulation/kernels.cpp)
fourstroke_internal(fourstroke_ascend)
fourstroke_optimize(fourstroke_ascend -O2 -ftree-vectorize)
target_include_directories(fourstroke_ascend PRIVATE model/include)
# Parsing the standard headers costs more than most of these files, so each group is one translation unit.
set_target_properties(fourstroke_ascend PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group planner host tools)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
# The kernel's code only records instructions, and there are many variants of it.
set_source_files_properties(simulation/kernels.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_ascend> $<TARGET_OBJECTS:fourstroke_model_objects>)
# For the tests and the Python module, which leave out what uses these sources. It is no part of the installed package.
target_compile_definitions(fourstroke INTERFACE $<BUILD_INTERFACE:FOURSTROKE_ASCEND>)

# `fourstroke check` compiles against these headers, and `fourstroke export` copies from these sources.
if(FOURSTROKE_PYTHON)
  set(share fourstroke/share)
  install(DIRECTORY driver kernel project DESTINATION ${share}/ascend COMPONENT python)
  install(DIRECTORY model DESTINATION ${share}/ascend COMPONENT python FILES_MATCHING PATTERN *.h)
  install(DIRECTORY ../plan/ascend DESTINATION ${share}/plan COMPONENT python FILES_MATCHING PATTERN *.h PATTERN layout.cpp)
  install(FILES ../plan/json.h DESTINATION ${share}/plan COMPONENT python)
  install(FILES ../core/error.h ../core/formats.h ../core/numbers.h ../core/position.h DESTINATION ${share}/core
          COMPONENT python)
  install(FILES ../../include/fourstroke/quantize.h ../../include/fourstroke/tensor.h DESTINATION ${share}/fourstroke
          COMPONENT python)
endif()

if(FOURSTROKE_ASCEND_CHIP)
  add_subdirectory(driver)
  add_dependencies(fourstroke fourstroke_ascend_driver)
endif()
