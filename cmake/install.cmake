# Installs the libraries as a package for find_package(fourstroke) and pkg-config. The component `library` is all of
# it; the component `python` puts the C library inside the Python package.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(fourstroke-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(cmake/fourstroke-config.cmake.in fourstroke-config.cmake @ONLY)
set(config_files ${PROJECT_BINARY_DIR}/fourstroke-config.cmake ${PROJECT_BINARY_DIR}/fourstroke-config-version.cmake)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fourstroke)
install(TARGETS fourstroke EXPORT fourstroke-targets)
install(TARGETS fourstroke_c EXPORT fourstroke-c-targets OPTIONAL) # Only the static library may have been built.
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT fourstroke-targets NAMESPACE fourstroke:: DESTINATION ${package_dir})
install(EXPORT fourstroke-c-targets NAMESPACE fourstroke:: DESTINATION ${package_dir})
install(FILES ${config_files} DESTINATION ${package_dir})
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(pc_libs [[-L${libdir} -lfourstroke_c]])
configure_file(cmake/fourstroke.pc.in fourstroke.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fourstroke.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT FOURSTROKE_PYTHON)
  return()
endif()
# A wheel cannot hold a symbolic link, so it has only the file that programs load, and its package files name that.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
set(wheel ${PROJECT_BINARY_DIR}/wheel)
install(TARGETS fourstroke_c RUNTIME DESTINATION fourstroke/lib ARCHIVE DESTINATION fourstroke/lib
        LIBRARY DESTINATION fourstroke/lib NAMELINK_SKIP)
install(FILES include/fourstroke/c.h DESTINATION fourstroke/include/fourstroke)
file(GENERATE OUTPUT ${wheel}/fourstroke-c-targets.cmake INPUT ${PROJECT_SOURCE_DIR}/cmake/wheel-targets.cmake.in)
install(FILES ${config_files} ${wheel}/fourstroke-c-targets.cmake DESTINATION fourstroke/lib/cmake/fourstroke)
set(pc_to_include ../../include)
if(NOT WIN32)
  set(pc_libs [[${libdir}/$<TARGET_FILE_NAME:fourstroke_c> -Wl,-rpath,${libdir}]])
endif()
configure_file(cmake/fourstroke.pc.in ${wheel}/fourstroke.pc.in @ONLY)
file(GENERATE OUTPUT ${wheel}/fourstroke.pc INPUT ${wheel}/fourstroke.pc.in)
install(FILES ${wheel}/fourstroke.pc DESTINATION fourstroke/lib/pkgconfig)
