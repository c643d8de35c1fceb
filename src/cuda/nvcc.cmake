# Finds nvcc and sets `with_nvcc`. CMake's own CUDA language is not used, as it cannot look at ptxas's log.
set(FOURSTROKE_CUDA OFF CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc works")
option(FOURSTROKE_ALLOW_SPILLS "Let a register spill in a CUDA kernel be a warning, even in a build with tests" OFF)
set(with_nvcc OFF)
if(NOT FOURSTROKE_CUDA)
  return()
endif()

find_program(FOURSTROKE_NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
set(nvcc ${FOURSTROKE_NVCC} -std=c++20 -ccbin ${CMAKE_CXX_COMPILER})
set(problem "nvcc is not on PATH or under CUDA_HOME")
if(FOURSTROKE_NVCC)
  file(REAL_PATH ${FOURSTROKE_NVCC} real_nvcc)
  cmake_path(SET toolkit NORMALIZE ${real_nvcc}/../..)
  file(GLOB toolkits ${toolkit} ${toolkit}/targets/*)
  find_library(FOURSTROKE_CUDART cudart_static HINTS ${toolkit} ${toolkits} PATH_SUFFIXES lib64 lib)
  find_path(FOURSTROKE_CUDART_INCLUDE cuda_runtime_api.h HINTS ${toolkit} ${toolkits} PATH_SUFFIXES include)
  # Fails if nvcc is too old for these flags, or does not take this C++ compiler.
  execute_process(COMMAND ${nvcc} -arch=sm_90a -E -x cu /dev/null RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE problem)
  if(NOT failed AND FOURSTROKE_CUDART AND FOURSTROKE_CUDART_INCLUDE)
    set(with_nvcc ON)
  elseif(NOT failed)
    set(problem "libcudart_static.a and its headers are not under ${toolkit}")
  endif()
endif()
if(NOT with_nvcc AND FOURSTROKE_CUDA STREQUAL "AUTO")
  message(STATUS "Building without the CUDA kernels: ${problem}")
elseif(NOT with_nvcc)
  message(FATAL_ERROR "FOURSTROKE_CUDA is ${FOURSTROKE_CUDA}, but: ${problem}")
endif()

# Adds one source's kernels to the library, for each of the -gencode values that follow.
function(fourstroke_nvcc source)
  string(MAKE_C_IDENTIFIER ${source} name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  list(TRANSFORM ARGN PREPEND -gencode= OUTPUT_VARIABLE chips)
  set(checker ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run_nvcc.cmake)
  set(strict ${FOURSTROKE_TESTS})
  if(FOURSTROKE_ALLOW_SPILLS)
    set(strict OFF)
  endif()
  # A division that rounds exactly calls a subroutine, which costs registers. The other kind is within 2 ulp.
  add_custom_command(OUTPUT ${object} DEPENDS ${source} ${checker} DEPFILE ${object}.d VERBATIM COMMENT "nvcc ${source}"
    COMMAND ${CMAKE_COMMAND} -DOBJECT=${object} -DSTRICT=${strict} -P ${checker} --
      ${nvcc} ${chips} -O2 -prec-div=false -Xptxas=-v -Xcompiler=-fPIC,-fvisibility=hidden -Xfatbin=-compress-all
      -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
      -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
  add_custom_target(fourstroke_${name} DEPENDS ${object})
  add_dependencies(fourstroke fourstroke_${name})
  target_sources(fourstroke PRIVATE ${object})
endfunction()
