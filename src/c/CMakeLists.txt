# The C ABI. Its objects see only the public headers. The tests link them too, so that the sanitizers follow their calls.
add_library(fourstroke_c_objects OBJECT calls.cpp convert.cpp)
target_link_libraries(fourstroke_c_objects PUBLIC fourstroke)
target_compile_definitions(fourstroke_c_objects PRIVATE FOURSTROKE_VERSION="${PROJECT_VERSION}")
target_compile_options(fourstroke_c_objects PRIVATE -Wall -Wextra -Wshadow)
set_target_properties(fourstroke_c_objects PROPERTIES UNITY_BUILD ON)
fourstroke_optimize(fourstroke_c_objects -O2)

# The number after `.so` is that of the ABI, which never breaks.
add_library(fourstroke_c SHARED $<TARGET_OBJECTS:fourstroke_c_objects>)
add_library(fourstroke::c ALIAS fourstroke_c)
target_link_libraries(fourstroke_c PRIVATE fourstroke)
target_include_directories(fourstroke_c INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(fourstroke_c PROPERTIES SOVERSION 1 EXPORT_NAME c)

# Hidden visibility is not enough: the standard library's templates would still be exported.
if(WIN32)
  target_compile_definitions(fourstroke_c_objects PRIVATE FOURSTROKE_EXPORTS)
  # Microsoft's linker looks for these names, and MinGW's takes them too.
  set_target_properties(fourstroke_c PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
elseif(APPLE)
  target_link_options(fourstroke_c PRIVATE LINKER:-exported_symbols_list,${CMAKE_CURRENT_SOURCE_DIR}/exports.txt)
else()
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  # Worker threads may sleep in its code, so dlclose() must leave it mapped.
  target_link_options(fourstroke_c PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(fourstroke_c PROPERTIES LINK_DEPENDS ${exports})
endif()
