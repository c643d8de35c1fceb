# Each target is one translation unit, since parsing GoogleTest costs more than most of these files. So names in their
# unnamed namespaces must differ.
add_library(fourstroke_test_support OBJECT
  support/array.cpp support/codes.cpp support/features.cpp support/harness.cpp support/inputs.cpp
  support/scenario.cpp support/subject.cpp)
# <windows.h> would spill its macros into the other files.
target_sources(fourstroke_test_support PRIVATE support/pages.cpp)
set_source_files_properties(support/pages.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(fourstroke_test_support PUBLIC .)
target_link_libraries(fourstroke_test_support PUBLIC fourstroke GTest::gtest)
fourstroke_test_code(fourstroke_test_support -O2)

# Sanitized tests spend their time making inputs and the reference. Optimizing the kernels would cost more than it saves.
foreach(target fourstroke fourstroke_test_support)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Sanitize>:-O1>)
endforeach()

# A program that links this defines subjects().
add_library(fourstroke_conformance OBJECT conformance/pairs_test.cpp conformance/pitfalls_test.cpp)
target_link_libraries(fourstroke_conformance PUBLIC fourstroke_test_support)
fourstroke_test_code(fourstroke_conformance -O0)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
# Several of the others fork, or read /proc.
if(WIN32 OR APPLE)
  set(sources arguments backward bfloat16 c_interface cache_threads concurrency formats integer_decode merge quantized
              random serving support_matrix team)
  list(TRANSFORM sources APPEND _test.cpp)
endif()
add_executable(fourstroke_tests ${sources} support/allocations.cpp)
target_link_libraries(fourstroke_tests PRIVATE
  fourstroke_c_objects fourstroke_conformance fourstroke_test_support GTest::gtest_main)
target_compile_definitions(fourstroke_tests PRIVATE FOURSTROKE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
fourstroke_test_code(fourstroke_tests -O0)
add_test(NAME cpp COMMAND fourstroke_tests --gtest_brief=1)
if(WIN32 OR APPLE)
  add_subdirectory(ports)
  return()
endif()

if(FOURSTROKE_BFLOAT16_ISAS AND CMAKE_BUILD_TYPE STREQUAL "Release")
  set(isas ${FOURSTROKE_BFLOAT16_ISAS})
  list(REMOVE_ITEM isas avx512_bf16)
  # The vector kernels use nearly every register, and are written for the way that GCC allots them.
  if("avx512" IN_LIST FOURSTROKE_ISAS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND isas avx2 avx512 avx512_dot avx512_bf16)
  endif()
  list(TRANSFORM isas REPLACE ".+" "$<TARGET_OBJECTS:fourstroke_\\0>" OUTPUT_VARIABLE objects)
  add_test(NAME spills COMMAND python3 ${PROJECT_SOURCE_DIR}/tests/spills.py ${CMAKE_OBJDUMP} ${objects})
endif()

# It compiles the default executor again, since the library's copy comes with the real quota.
add_executable(fourstroke_quota_test quota_program.cpp ../../src/cpu/threads.cpp ../../src/cpu/pool.cpp)
target_link_libraries(fourstroke_quota_test PRIVATE fourstroke GTest::gtest_main)
if(FOURSTROKE_OPENMP)
  target_link_libraries(fourstroke_quota_test PRIVATE OpenMP::OpenMP_CXX)
  target_compile_definitions(fourstroke_quota_test PRIVATE FOURSTROKE_OPENMP)
endif()
fourstroke_test_code(fourstroke_quota_test -O0)
add_test(NAME quota COMMAND fourstroke_quota_test --gtest_brief=1)
set_tests_properties(quota PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=8;OMP_THREAD_LIMIT=8;OMP_DYNAMIC=false")

# For ThreadSanitizer, which brings its own operator new.
add_executable(fourstroke_thread_tests EXCLUDE_FROM_ALL
  cache_threads_test.cpp concurrency_test.cpp pool_test.cpp team_test.cpp)
fourstroke_test_code(fourstroke_thread_tests -O0)
target_link_libraries(fourstroke_thread_tests PRIVATE fourstroke_test_support GTest::gtest_main)
set_target_properties(fourstroke_thread_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

function(fourstroke_model isa source)
  set(target fourstroke_${isa}_model)
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/kernels/${source})
  fourstroke_name_isa(${target} ${isa} ${isa}_model)
  target_include_directories(${target} BEFORE PRIVATE avx512_model)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og> -Wno-psabi)
  target_sources(fourstroke_test_support INTERFACE $<TARGET_OBJECTS:${target}>)
  # The linter meets the same code in the real instruction sets. For `avx512` it reads the model instead, header and all.
  if(isa STREQUAL "avx512")
    set(target fourstroke_avx512)
  endif()
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# The tests of threads run no model.
if("avx512" IN_LIST FOURSTROKE_ISAS AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  target_compile_definitions(fourstroke_test_support PRIVATE FOURSTROKE_AVX512_MODELS)
  fourstroke_model(avx512 kernels.cpp)
  target_sources(fourstroke_avx512_model PRIVATE ${PROJECT_SOURCE_DIR}/src/cpu/kernels/program/operations.cpp)
  fourstroke_model(avx512_dot dot_kernel.cpp)
  fourstroke_model(avx512_bf16 bfloat16_kernel.cpp)
  fourstroke_model(amx bfloat16_kernel.cpp)
  # The tests of those two spend their time here, in any kind of build.
  target_sources(fourstroke_test_support PRIVATE avx512_model/bfloat16.cpp)
  set_source_files_properties(avx512_model/bfloat16.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
