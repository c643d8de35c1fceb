# Builds the kernel with the vendor's compiler and adds the backend "ascend". Written from CANN's documentation: this
# project has never run it.
if(FOURSTROKE_ASCEND_CHIP STREQUAL "910b2")
  set(arch 2201)
elseif(FOURSTROKE_ASCEND_CHIP MATCHES "^950(pr|dt)$")
  set(arch 3510)
else()
  message(FATAL_ERROR "FOURSTROKE_ASCEND_CHIP is '${FOURSTROKE_ASCEND_CHIP}'; expected 910b2, 950pr or 950dt")
endif()

find_path(ACL_INCLUDE_DIR acl/acl.h HINTS $ENV{ASCEND_HOME_PATH}/include)
find_library(ACL_LIBRARY ascendcl HINTS $ENV{ASCEND_HOME_PATH}/lib64)
if(NOT ACL_INCLUDE_DIR OR NOT ACL_LIBRARY)
  message(FATAL_ERROR "FOURSTROKE_ASCEND_CHIP needs the CANN toolkit; source its set_env.sh first")
endif()
set(CMAKE_ASC_ARCHITECTURES dav-${arch})
find_package(ASC REQUIRED)
enable_language(ASC)

set(dtypes float16 bfloat16)
set(elements half bfloat16_t)
foreach(dtype element IN ZIP_LISTS dtypes elements)
  set(kernel fourstroke_ascend_${dtype})
  add_library(${kernel} SHARED host/launch.asc)
  target_include_directories(${kernel} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Without ENABLE_CV_COMM_VIA_SSBUF the 950 would send P from UB to L1 by way of GM.
  target_compile_definitions(${kernel} PRIVATE FOURSTROKE_ASCEND_ARCH=Arch${arch} FOURSTROKE_ASCEND_ELEMENT=${element}
                             FOURSTROKE_ASCEND_ENTRY=launch_${dtype} $<$<EQUAL:${arch},3510>:ENABLE_CV_COMM_VIA_SSBUF=true>)
  target_compile_options(${kernel} PRIVATE --npu-arch=dav-${arch} --cce-auto-sync=off)
  target_link_libraries(fourstroke PRIVATE $<BUILD_INTERFACE:${kernel}>)
endforeach()

target_sources(fourstroke_ascend PRIVATE host/npu.cpp)
target_include_directories(fourstroke_ascend PRIVATE ${ACL_INCLUDE_DIR})
target_compile_definitions(fourstroke_ascend PRIVATE FOURSTROKE_ASCEND_CHIP="${FOURSTROKE_ASCEND_CHIP}")
target_link_libraries(fourstroke PRIVATE ${ACL_LIBRARY})
