# A cross build cannot use the system's GoogleTest: point FETCHCONTENT_SOURCE_DIR_GOOGLETEST at its sources instead.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(GTest CONFIG QUIET)
endif()
if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
  # Its warnings are not ours to mend, and newer compilers find some.
  target_compile_options(gtest PRIVATE -O0 -w)
endif()

# Tests spend their time in the library, so their own code is optimized no further than `level`.
function(fourstroke_test_code target level)
  fourstroke_internal(${target})
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

set(FOURSTROKE_UNOPTIMIZED "" CACHE STRING "Targets that a build for tests hardly runs, and so compiles with -O0")
foreach(target IN LISTS FOURSTROKE_UNOPTIMIZED)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

add_subdirectory(cpp)
if(WIN32 OR APPLE)
  return()
endif()
add_subdirectory(fuzz)
add_subdirectory(lint)

if(NOT CMAKE_CROSSCOMPILING)
  enable_language(C)
  add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples
    -DCXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCXX_FLAGS=${CMAKE_CXX_FLAGS}"
    -DC_COMPILER=${CMAKE_C_COMPILER} "-DC_FLAGS=${CMAKE_C_FLAGS}" -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()

if(FOURSTROKE_ASCEND)
  add_subdirectory(ascend)
endif()
# The sanitizers cannot follow the emulator's fibers. It checks every access itself.
if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_subdirectory(cuda)
endif()
