find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# DLPack's makers publish its header on PyPI inside this package. Finding it does not import it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(FOURSTROKE_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${tvm_ffi}/include ${tvm_ffi}/3rdparty/dlpack/include NO_DEFAULT_PATH)
if(NOT FOURSTROKE_DLPACK_INCLUDE)
  message(FATAL_ERROR "dlpack/dlpack.h was not found: pip install apache-tvm-ffi, or set FOURSTROKE_DLPACK_INCLUDE")
endif()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
# At nanobind's usual -Os, copying and clearing the views would take a tenth of a tiny call.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOSTRIP NOMINSIZE NB_DOMAIN fourstroke ${sources})
fourstroke_optimize(_core -O2)
target_include_directories(_core SYSTEM PRIVATE ${FOURSTROKE_DLPACK_INCLUDE})
fourstroke_internal(_core)
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0) # nanobind's headers are parsed once
target_compile_definitions(_core PRIVATE FOURSTROKE_VERSION="${PROJECT_VERSION}"
  FOURSTROKE_C_LIBRARY="$<TARGET_FILE_NAME:fourstroke_c>")
target_link_libraries(_core PRIVATE fourstroke)
if(TARGET fourstroke_model)
  add_dependencies(_core fourstroke_model)
endif()
install(TARGETS _core LIBRARY DESTINATION fourstroke)

# auditwheel would bundle this library under a new name, and so start a second pool beside PyTorch's. Under its own
# name, as PyTorch ships it too, whichever copy is loaded first serves both.
if(FOURSTROKE_BUNDLE_OPENMP)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1
                  OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH ${libgomp} libgomp)
  install(PROGRAMS ${libgomp} DESTINATION fourstroke RENAME libgomp.so.1)
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
  set_target_properties(fourstroke_c PROPERTIES INSTALL_RPATH $ORIGIN/..)
endif()
