find_package(GTest REQUIRED)

add_executable(ascend_tests cases.cpp kernel_test.cpp mistakes_test.cpp model_test.cpp planner_test.cpp)
fourstroke_internal(ascend_tests)
target_include_directories(ascend_tests PRIVATE ${PROJECT_SOURCE_DIR}/src/ascend/model/include)
# The time goes into the model, which is in the library.
target_compile_options(ascend_tests PRIVATE -O0)
target_link_libraries(ascend_tests PRIVATE fourstroke GTest::gtest_main)
add_test(NAME ascend COMMAND ascend_tests)
