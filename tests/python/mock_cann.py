"""A toolkit in CANN's place, so that our real CMake files and host code can run: its device is the model.

As a script, this is that toolkit's compiler.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from fourstroke._tools.check import compiler, kernels
from fourstroke._tools.check.model import HEADERS, LIBRARY, Chip

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
AVAILABLE = bool(CMAKE) and LIBRARY.exists()

# Like the vendor's package, it empties the flags of a release build.
MODULES = {
    "ASCConfig": 'list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})\nset(CMAKE_CXX_FLAGS_RELEASE "")',
    "CMakeDetermineASCCompiler": """
        set(CMAKE_ASC_COMPILER $ENV{ASCEND_HOME_PATH}/bin/bisheng)
        set(CMAKE_ASC_COMPILER_ENV_VAR ASC)
        file(WRITE ${CMAKE_PLATFORM_INFO_DIR}/CMakeASCCompiler.cmake
             "set(CMAKE_ASC_COMPILER ${CMAKE_ASC_COMPILER})\nset(CMAKE_ASC_COMPILER_LOADED 1)
              set(CMAKE_ASC_SOURCE_FILE_EXTENSIONS asc)\nset(CMAKE_ASC_OUTPUT_EXTENSION .o)")""",
    "CMakeTestASCCompiler": "set(CMAKE_ASC_COMPILER_WORKS 1 CACHE INTERNAL yes)",
    "CMakeASCInformation": """
        set(CMAKE_INCLUDE_FLAG_ASC -I)
        set(CMAKE_ASC_COMPILE_OBJECT "<CMAKE_ASC_COMPILER> <DEFINES> <INCLUDES> <FLAGS> -o <OBJECT> <SOURCE>")
        set(link "${CMAKE_CXX_COMPILER} <OBJECTS> -o <TARGET> <LINK_LIBRARIES> -Wl,-rpath,$ENV{ASCEND_HOME_PATH}/lib64")
        set(CMAKE_ASC_LINK_EXECUTABLE "${link}")
        set(CMAKE_ASC_CREATE_SHARED_LIBRARY "${link} -shared")""",
}


def install(home, target):
    """Returns the environment that its set_env.sh would leave."""
    for folder in ("bin", "cmake", "include/ascend/model", "lib64"):
        (home / folder).mkdir(parents=True)
    for name, text in MODULES.items():
        (home / "cmake" / f"{name}.cmake").write_text(text + "\n")
    (home / "include/acl").symlink_to(HEADERS / "include/acl")
    (home / "include/ascend/model/api").symlink_to(HEADERS / "api")
    for name in ("libascendcl.so", LIBRARY.name):
        (home / "lib64" / name).symlink_to(LIBRARY)
    (home / "bin/bisheng").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    (home / "bin/bisheng").chmod(0o755)
    path = os.pathsep.join([str(home / "bin"), str(Path(CMAKE).parent), os.environ["PATH"]])
    return os.environ | {
        "ASCEND_HOME_PATH": str(home),
        "ASC_DIR": str(home / "cmake"),
        "PATH": path,
        "FOURSTROKE_MODEL_TARGET": target,
    }


def compile_one():
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version="a mock of bisheng")
    parser.add_argument("--npu-arch", required=True)
    parser.add_argument("--cce-auto-sync", default="on")
    parser.add_argument("-I", action="append", default=[])
    parser.add_argument("-D", action="append", default=[])
    parser.add_argument("-o", type=Path)
    parser.add_argument("source")
    args = parser.parse_args()
    os.environ["CXXFLAGS"] = "-fPIC"
    with tempfile.TemporaryDirectory() as folder:
        cxx = compiler._Compiler(Chip("", int(args.npu_arch.removeprefix("dav-"))), Path(folder), args.I, args.D)
        source = cxx.preprocess(args.source)
        cxx.compile(source, kernels.rewrite(source, auto_sync=args.cce_auto_sync == "on", with_headers=set()), args.o)


if __name__ == "__main__":
    compile_one()
