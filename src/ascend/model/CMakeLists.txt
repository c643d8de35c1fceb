# The model of the AI core. Its objects go into the library, and into a shared one for the programs of `fourstroke check`.
file(GLOB engine CONFIGURE_DEPENDS *.cpp)
file(GLOB api CONFIGURE_DEPENDS api/*.cpp)
add_library(fourstroke_model_objects OBJECT ${engine} ${api})
fourstroke_internal(fourstroke_model_objects)
fourstroke_optimize(fourstroke_model_objects -O2 -ftree-vectorize)
target_include_directories(fourstroke_model_objects PUBLIC include)
set_target_properties(fourstroke_model_objects PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${engine} PROPERTIES UNITY_GROUP engine)
set_source_files_properties(${api} PROPERTIES UNITY_GROUP api)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

set_target_properties(fourstroke_model_objects PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(fourstroke_model_objects PRIVATE -fno-semantic-interposition)
file(GLOB board CONFIGURE_DEPENDS board/*.cpp)
# Only the Python package builds this library. It allows no undefined symbols, so it could not link with Clang's
# sanitizers.
add_library(fourstroke_model SHARED EXCLUDE_FROM_ALL ${board} ${PROJECT_SOURCE_DIR}/src/plan/ascend/chip.cpp
            ${PROJECT_SOURCE_DIR}/src/core/interruption.cpp)
fourstroke_internal(fourstroke_model)
fourstroke_optimize(fourstroke_model -O1)
set_target_properties(fourstroke_model PROPERTIES CXX_VISIBILITY_PRESET default UNITY_BUILD ON)
target_link_libraries(fourstroke_model PRIVATE fourstroke_model_objects Threads::Threads)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/board/exports.map)
target_link_options(fourstroke_model PRIVATE LINKER:--no-undefined LINKER:--version-script=${exports})
set_target_properties(fourstroke_model PROPERTIES LINK_DEPENDS ${exports})

if(FOURSTROKE_PYTHON)
  install(TARGETS fourstroke_model LIBRARY DESTINATION fourstroke/lib COMPONENT python)
endif()
