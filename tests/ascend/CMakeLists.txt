add_executable(ascend_tests
  cases.cpp kernel_test.cpp mistakes_test.cpp model_test.cpp planner_test.cpp timing_test.cpp variants_test.cpp)
fourstroke_test_code(ascend_tests -O0)
target_include_directories(ascend_tests PRIVATE ${PROJECT_SOURCE_DIR}/src/ascend/model/include)
target_link_libraries(ascend_tests PRIVATE fourstroke GTest::gtest_main)
add_test(NAME ascend COMMAND ascend_tests --gtest_brief=1)
