# What Windows and macOS add to the tests. The programs lie beside the C library, since Windows looks for it there.
enable_language(C)
add_executable(paged_decode ${PROJECT_SOURCE_DIR}/examples/c/paged_decode.c)
target_link_libraries(paged_decode PRIVATE fourstroke::c)
add_test(NAME c_example COMMAND paged_decode)

add_executable(fourstroke_port_tests port_test.cpp)
fourstroke_test_code(fourstroke_port_tests -O0)
target_link_libraries(fourstroke_port_tests PRIVATE fourstroke GTest::gtest_main)
add_dependencies(fourstroke_port_tests fourstroke_c)
add_test(NAME port COMMAND fourstroke_port_tests --gtest_brief=1)
set_tests_properties(c_example port PROPERTIES TIMEOUT 300)

# Zig would give each thread 16 MiB of stack. Hosts give less: a new thread on macOS has this much.
if(WIN32)
  target_link_options(fourstroke_tests PRIVATE LINKER:--stack,524288)
endif()

set_target_properties(paged_decode fourstroke_port_tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:fourstroke_c>)
