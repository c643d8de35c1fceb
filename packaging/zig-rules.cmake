# Zig's archiver is a subcommand, which CMAKE_AR cannot express.
foreach(language C CXX)
  set(CMAKE_${language}_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_APPEND "<CMAKE_AR> ar qs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()

# Zig cannot read the file in which nanobind lists the symbols that Python will provide, so any may stay open.
if(APPLE)
  set(CMAKE_CXX_CREATE_SHARED_MODULE
      "<CMAKE_CXX_COMPILER> <LANGUAGE_COMPILE_FLAGS> -shared -Wl,-undefined,dynamic_lookup -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
endif()
