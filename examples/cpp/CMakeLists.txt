cmake_minimum_required(VERSION 3.22)
project(fourstroke_example LANGUAGES CXX)

find_package(fourstroke REQUIRED)
add_executable(prefill_and_decode prefill_and_decode.cpp)
target_link_libraries(prefill_and_decode PRIVATE fourstroke::fourstroke)
