# libfourstroke_ascend: the kernels and the calls of ACL. It is also a project of its own, for use beside an installed wheel.
cmake_minimum_required(VERSION 3.16)
project(fourstroke_ascend_driver LANGUAGES CXX)

# Only the architecture matters here. The part and its cores are read at run time.
if(FOURSTROKE_ASCEND_CHIP MATCHES "^910")
  set(arch 2201)
elseif(FOURSTROKE_ASCEND_CHIP MATCHES "^950")
  set(arch 3510)
else()
  message(FATAL_ERROR "FOURSTROKE_ASCEND_CHIP is '${FOURSTROKE_ASCEND_CHIP}'; expected a chip such as 910b4 or 950pr")
endif()
include(cann.cmake)

add_library(fourstroke_ascend_driver SHARED driver.cpp launch.asc)
set_target_properties(fourstroke_ascend_driver PROPERTIES OUTPUT_NAME fourstroke_ascend CXX_STANDARD 17)
target_include_directories(fourstroke_ascend_driver PRIVATE ../..)
use_cann_for_attention(fourstroke_ascend_driver)

install(TARGETS fourstroke_ascend_driver LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
if(FOURSTROKE_PYTHON)
  install(TARGETS fourstroke_ascend_driver LIBRARY DESTINATION fourstroke/lib COMPONENT python)
endif()
