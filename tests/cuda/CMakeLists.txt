# The kernels' own sources, compiled for the host: the twins come before the real instructions on the include path.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(fourstroke_cuda_emulated OBJECT emulator/emulator.cpp ${kernels})
target_include_directories(fourstroke_cuda_emulated BEFORE PUBLIC twins .)
fourstroke_test_code(fourstroke_cuda_emulated -O2)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(cuda_tests devices.cpp ${sources})
target_link_libraries(cuda_tests PRIVATE
  fourstroke_cuda_emulated fourstroke_conformance fourstroke_test_support GTest::gtest_main)
target_include_directories(cuda_tests BEFORE PRIVATE twins)
fourstroke_test_code(cuda_tests -O0)
if(TARGET fourstroke_cuda_device)
  target_compile_definitions(cuda_tests PRIVATE FOURSTROKE_HAS_CUDA)
  target_include_directories(cuda_tests SYSTEM PRIVATE ${FOURSTROKE_CUDART_INCLUDE})

  add_executable(cuda_runtime_tests runtime/runtime_test.cpp)
  fourstroke_test_code(cuda_runtime_tests -O0)
  target_include_directories(cuda_runtime_tests SYSTEM PRIVATE ${FOURSTROKE_CUDART_INCLUDE})
  target_link_libraries(cuda_runtime_tests PRIVATE fourstroke GTest::gtest_main)
  foreach(call GetDeviceCount DeviceGetAttribute GetDevice SetDevice MallocAsync FreeAsync FuncSetAttribute LaunchKernel
               MemsetAsync DriverGetVersion GetDriverEntryPoint GetDriverEntryPointByVersion)
    target_link_options(cuda_runtime_tests PRIVATE LINKER:--wrap=cuda${call})
  endforeach()
  add_test(NAME cuda_runtime COMMAND cuda_runtime_tests --gtest_brief=1)
endif()
add_test(NAME cuda COMMAND cuda_tests --gtest_brief=1)
set_tests_properties(cuda PROPERTIES LABELS emulator)

add_test(NAME ptxas_log COMMAND ${CMAKE_COMMAND} -DCHECKER=${PROJECT_SOURCE_DIR}/src/cuda/run_nvcc.cmake
  -P ${CMAKE_CURRENT_SOURCE_DIR}/ptxas_log_test.cmake)

set(FOURSTROKE_CUTLASS "" CACHE PATH "CUTLASS's include folder, for the test that compares layouts with CuTe's")
if(FOURSTROKE_CUTLASS)
  if(NOT FOURSTROKE_CUDART_INCLUDE)
    message(FATAL_ERROR "FOURSTROKE_CUTLASS is set, but CuTe needs the headers that come with nvcc: set FOURSTROKE_CUDA=ON")
  endif()
  add_executable(cute_tests cute/layouts_test.cpp)
  target_include_directories(cute_tests BEFORE PRIVATE twins)
  target_include_directories(cute_tests SYSTEM PRIVATE
    ${FOURSTROKE_CUTLASS} ${FOURSTROKE_CUDART_INCLUDE} ${FOURSTROKE_CUDART_INCLUDE}/cccl)
  target_link_libraries(cute_tests PRIVATE fourstroke_cuda_emulated fourstroke GTest::gtest_main)
  fourstroke_test_code(cute_tests -O0)
  add_test(NAME cute COMMAND cute_tests --gtest_brief=1)
endif()

# The Python module once more, from the same objects, with the emulator as its GPU.
if(TARGET _core)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_library(emulated_core MODULE python/devices.cpp $<TARGET_OBJECTS:_core>)
  target_include_directories(emulated_core BEFORE PRIVATE twins)
  target_link_libraries(emulated_core PRIVATE fourstroke_cuda_emulated $<TARGET_PROPERTY:_core,LINK_LIBRARIES>)
  fourstroke_test_code(emulated_core -O0)
  add_test(NAME cuda_python COMMAND ${Python_EXECUTABLE} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/python)
  set_tests_properties(cuda_python PROPERTIES LABELS emulator
    ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/python;FOURSTROKE_TEST_MODULE=$<TARGET_FILE:emulated_core>")
endif()
