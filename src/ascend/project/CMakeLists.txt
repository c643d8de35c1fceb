cmake_minimum_required(VERSION 3.16)
project(attention LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)

file(STRINGS kernel.asc arch REGEX "^#define FOURSTROKE_ASCEND_ARCH ")
string(REGEX MATCH "[0-9]+" arch "${arch}")
include(src/ascend/driver/cann.cmake)

add_executable(baseline baseline.asc)
use_cann(baseline)

add_library(kernel SHARED kernel.asc)
target_include_directories(kernel PUBLIC src)
use_cann_for_attention(kernel)

add_executable(attention main.cpp src/plan/ascend/layout.cpp)
target_link_libraries(attention PRIVATE kernel)
use_cann(attention)
