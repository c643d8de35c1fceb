# Each target is one translation unit, since parsing GoogleTest costs more than most of these files. So names in their
# unnamed namespaces must differ.
add_library(fourstroke_test_support OBJECT
  support/allocations.cpp support/array.cpp support/harness.cpp support/inputs.cpp support/scenario.cpp)
target_include_directories(fourstroke_test_support PUBLIC .)
target_link_libraries(fourstroke_test_support PUBLIC fourstroke GTest::gtest)
fourstroke_test_code(fourstroke_test_support -O2)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(fourstroke_tests ${sources})
target_link_libraries(fourstroke_tests PRIVATE fourstroke_test_support GTest::gtest_main)
fourstroke_test_code(fourstroke_tests -O0)
add_test(NAME cpp COMMAND fourstroke_tests --gtest_brief=1)

if("avx512" IN_LIST FOURSTROKE_ISAS)
  add_library(fourstroke_avx512_model OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/kernels/kernels.cpp)
  fourstroke_internal(fourstroke_avx512_model)
  target_include_directories(fourstroke_avx512_model BEFORE PRIVATE avx512_model)
  target_compile_definitions(fourstroke_avx512_model PRIVATE
    FOURSTROKE_ISA=avx512_model FOURSTROKE_ISA_HEADER="cpu/simd/avx512.h")
  target_compile_options(fourstroke_avx512_model PRIVATE $<$<CONFIG:Release>:-Og> -Wno-psabi)
  target_sources(fourstroke_test_support INTERFACE $<TARGET_OBJECTS:fourstroke_avx512_model>)
endif()
