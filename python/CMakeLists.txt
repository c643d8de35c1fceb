find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOSTRIP
  bindings/arrays.cpp
  bindings/attention.cpp
  bindings/module.cpp
  bindings/options.cpp
  bindings/quantization.cpp
  bindings/serving.cpp)
fourstroke_internal(_core)
target_compile_definitions(_core PRIVATE FOURSTROKE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE fourstroke)
install(TARGETS _core LIBRARY DESTINATION fourstroke)
