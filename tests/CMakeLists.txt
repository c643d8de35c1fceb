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
  target_compile_options(gtest PRIVATE -O0)
endif()

# Tests spend their time in the library, so their own code is optimized no further than `level`.
function(fourstroke_test_code target level)
  fourstroke_internal(${target})
  target_compile_options(${target} PRIVATE ${level})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

add_subdirectory(cpp)
