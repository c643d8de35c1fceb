cmake_minimum_required(VERSION 3.22)
project(fourstroke VERSION 0.1.0 LANGUAGES CXX)

# The kernels use GNU's vector extensions. On Windows, GCC does not align the stack for AVX.
if(MSVC OR (WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, Fourstroke needs Clang with its GNU command line. docs/install.md says how to get it")
endif()

# On macOS and Windows, PyTorch brings an OpenMP runtime that stops the process if it meets a second one.
if(NOT APPLE AND NOT WIN32)
  find_package(OpenMP QUIET COMPONENTS CXX)
endif()
option(FOURSTROKE_OPENMP "Run on OpenMP's threads by default, and not on a pool of our own" ${OpenMP_CXX_FOUND})
option(FOURSTROKE_ASCEND "Build the Ascend planner, kernel, model and tools" ON)
option(FOURSTROKE_PYTHON "Build the Python module" OFF)
option(FOURSTROKE_BUNDLE_OPENMP "Install GNU OpenMP's library beside the Python module" OFF)
option(FOURSTROKE_TESTS "Build the C++ tests" OFF)
option(FOURSTROKE_BENCHMARKS "Build the microkernel benchmarks" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(fourstroke STATIC)

# Parsing the standard headers costs more than most of these files, so a few folders make one translation unit.
set_target_properties(fourstroke PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(fourstroke_sources name)
  list(TRANSFORM ARGN REPLACE ".+" "src/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  target_sources(fourstroke PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
endfunction()
fourstroke_sources(api reference api serving)
fourstroke_sources(cpu plan/cpu cpu cpu/program)
fourstroke_sources(core core)

add_library(fourstroke::fourstroke ALIAS fourstroke)
target_compile_features(fourstroke PUBLIC cxx_std_20)
target_include_directories(fourstroke PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fourstroke PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(fourstroke PRIVATE FOURSTROKE_VERSION="${PROJECT_VERSION}")
if(FOURSTROKE_OPENMP)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(fourstroke PRIVATE OpenMP::OpenMP_CXX)
  target_compile_definitions(fourstroke PRIVATE FOURSTROKE_OPENMP)
elseif(FOURSTROKE_BUNDLE_OPENMP)
  message(FATAL_ERROR "FOURSTROKE_BUNDLE_OPENMP is on, but FOURSTROKE_OPENMP is off")
endif()

# Gives a target the project's private headers and flags. Results keep their bits only if the compiler fuses nothing
# by itself.
function(fourstroke_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-trapping-math)
endfunction()
fourstroke_internal(fourstroke)

# Puts cheaper flags in the place of a Release build's -O3, which only the kernels repay. Any other level stays.
function(fourstroke_optimize target)
  if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O3")
    target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:${ARGN}>")
  endif()
endfunction()
fourstroke_optimize(fourstroke -O2 -ftree-vectorize)

add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/ascend)
add_subdirectory(src/c)
# Without its kernels, CUDA's planner only writes reports.
if(NOT TARGET fourstroke_cuda_device)
  fourstroke_optimize(fourstroke_cuda -O1)
endif()

if(FOURSTROKE_PYTHON)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  add_subdirectory(python)
endif()
if(FOURSTROKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FOURSTROKE_BENCHMARKS)
  add_subdirectory(bench)
endif()
include(cmake/install.cmake)
