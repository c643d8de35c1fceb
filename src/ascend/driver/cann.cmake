# Finds the vendor's compiler for the architecture in ${arch}, and defines use_cann(). Written from CANN's documentation:
# this project has never run it.
find_path(ACL_INCLUDE_DIR acl/acl.h HINTS $ENV{ASCEND_HOME_PATH}/include)
find_library(ACL_LIBRARY ascendcl HINTS $ENV{ASCEND_HOME_PATH}/lib64)
if(NOT ACL_INCLUDE_DIR OR NOT ACL_LIBRARY)
  message(FATAL_ERROR "The CANN toolkit was not found; source its set_env.sh first")
endif()

# The package empties these flags, and host code would lose its optimization.
set(release_flags "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_ASC_ARCHITECTURES dav-${arch})
find_package(ASC REQUIRED)
enable_language(ASC)
set(CMAKE_CXX_FLAGS_RELEASE "${release_flags}")

function(use_cann target)
  target_include_directories(${target} PRIVATE ${ACL_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${ACL_LIBRARY})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:ASC>:--npu-arch=dav-${arch}>)
endfunction()

# For a target that holds our kernels, which do all their synchronization themselves. Without the second definition, the
# 950 would send P from UB to L1 by way of GM.
function(use_cann_for_attention target)
  use_cann(${target})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:ASC>:--cce-auto-sync=off>)
  target_compile_definitions(${target} PRIVATE FOURSTROKE_ASCEND_ARCH=${arch}
                             $<$<EQUAL:${arch},3510>:ENABLE_CV_COMM_VIA_SSBUF=true>)
endfunction()
