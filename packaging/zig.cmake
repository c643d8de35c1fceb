# A toolchain file for the Clang inside Zig, which brings the headers and runtimes of Windows and macOS with it.
# ZIG_TARGET is x86_64-windows-gnu or aarch64-macos.14.0. ZIG is the program; under pip it is that of `ziglang`.
if(NOT ZIG)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0])"
                  OUTPUT_VARIABLE ziglang OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_program(ZIG zig HINTS ${ziglang} REQUIRED NO_DEFAULT_PATH)
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

if(ZIG_TARGET MATCHES "^x86_64-windows" AND NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
elseif(ZIG_TARGET MATCHES "^aarch64-macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
  set(zig_system_flags -fno-cxx-modules) # With them, Zig's copy of Apple's <float.h> defines nothing.
  set(CMAKE_INSTALL_NAME_TOOL /bin/false) # CMake insists on one, though these builds never run it.
elseif(NOT ZIG_TARGET MATCHES "^x86_64-windows")
  message(FATAL_ERROR "ZIG_TARGET is '${ZIG_TARGET}'; expected x86_64-windows-gnu or aarch64-macos.14.0")
endif()

set(CMAKE_C_COMPILER ${ZIG} cc --target=${ZIG_TARGET})
set(CMAKE_CXX_COMPILER ${ZIG} c++ --target=${ZIG_TARGET})
set(CMAKE_AR ${ZIG})
set(CMAKE_RANLIB ${ZIG})
set(CMAKE_STRIP "" CACHE FILEPATH "")
# Unlike Clang itself, Zig adds debug information by default, and UBSan where there is no optimization.
set(CMAKE_C_FLAGS_INIT "-g0 -fno-sanitize=undefined")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} ${zig_system_flags}")
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_DIR}/zig-rules.cmake)
