"""Builds a program with the user's C++ compiler: preprocess each file, rewrite its kernels, compile, link."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fourstroke._tools.check import errors, kernels
from fourstroke._tools.check.model import HEADERS, LIBRARY, Chip
from fourstroke._tools.check.source import Source

_LAUNCH_HEADER = re.compile(r"aclrtlaunch_(\w+)\.h")
_HOST_HEADER = re.compile(r"(acl|aclnn\w*|runtime)(/[\w/]+)?\.h")
_DEVICE_HEADER = re.compile(
    r"((lib|tiling|kernel_tiling|register|utils/debug|(adv|basic|c|micro|simt)_api)/[\w/]+"
    r"|kernel_(operator\w+|\w+_intf|tensor|tpipe|type|common|event|macros|utils)|tikicpulib)\.h"
)
_CORE_MACRO = re.compile(rb"^[ \t]*#[ \t]*(?:el)?if.*?\b(__DAV_\w*(?:CUBE|VEC)__)", re.MULTILINE)


def build(
    files: Sequence[str | Path],
    chip: Chip,
    folder: Path,
    *,
    include_dirs: Sequence[str | Path] = (),
    defines: Sequence[str] = (),
    auto_sync: bool = True,
) -> Path:
    """Returns the program. It writes only in `folder`, which starts empty."""
    for file in map(Path, files):
        if not file.is_file():
            raise OSError(f"{file} is a folder; expected source files" if file.is_dir() else f"there is no file {file}")
    for include_dir in map(Path, include_dirs):
        if not include_dir.is_dir():
            raise OSError(f"there is no folder {include_dir} to include from")
    compiler = _Compiler(chip, folder, include_dirs, defines)
    sources = [compiler.preprocess(os.fspath(file)) for file in files]
    objects = [folder / f"{number}.o" for number in range(len(files))]
    texts = [kernels.rewrite(source, auto_sync=auto_sync, with_headers=compiler.launch_headers) for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compiler.compile, sources, texts, objects))
    return compiler.link(objects)


class _Compiler:
    def __init__(self, chip: Chip, folder: Path, include_dirs: Sequence[str | Path], defines: Sequence[str]) -> None:
        self.launch_headers: set[str] = set()
        self._folder = folder
        self._command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        if not shutil.which(self._command[0]):
            raise OSError(f"there is no C++ compiler {self._command[0]}; install GCC or Clang, or name one in CXX")
        self._command += ["-std=gnu++17", "-pthread", "-w", "-Wno-narrowing", "-fmax-errors=3"]
        self._command += shlex.split(os.environ.get("CXXFLAGS", ""))
        # Of our own tree the program sees the API alone. That comes first, in case CANN's headers are on its path.
        self._api = folder / "include" / "ascend" / "model" / "api"
        self._api.parent.mkdir(parents=True)
        self._api.symlink_to(HEADERS / "api")
        folders = [HEADERS / "include", folder / "include", *map(Path, include_dirs), folder / "stand-ins"]
        core = {2201: 220, 3510: 310}[chip.architecture]
        macros = ["FOURSTROKE_CHECK", f"__NPU_ARCH__={chip.architecture}", f"__CCE_AICORE__={core}", *defines]
        self._preprocessing = [word for path in folders for word in ("-I", _as_operand(os.fspath(path)))]
        self._preprocessing += [word for macro in macros for word in ("-D", macro)]

    def preprocess(self, file: str) -> Source:
        # The vendor's compiler knows `half` without a header, but it leaves a host's .cpp file to another compiler.
        known = ["launch.h", *(["numbers.h"] if file.lower().endswith(".asc") else [])]
        words = [*self._preprocessing, *(word for name in known for word in ("-include", self._api / name))]
        while (result := self._run(*words, "-E", "-x", "c++", _as_operand(file))).returncode != 0:
            output = os.fsdecode(result.stderr)
            header = errors.missing_header(output)
            if header is None or not self._stand_in_for(header):
                raise ValueError(errors.first_error(output) + ("; -I names its folder" if header else ""))
        source = Source(os.fsdecode(result.stdout), (f"{HEADERS}/", f"{self._folder}/include/"))
        _refuse_core_macros(source)
        return source

    def _stand_in_for(self, header: str) -> bool:
        """A vendor's header that we lack is harmless until the program uses it, and then the error names the call."""
        path = self._folder / "stand-ins" / header
        if launch := _LAUNCH_HEADER.fullmatch(header):
            self.launch_headers.add(launch[1])
            text = kernels.launch_header(launch[1])
        elif _HOST_HEADER.fullmatch(header):
            text = "#include <acl/acl.h>\n"
        elif header.startswith("tiling/") and _DEVICE_HEADER.fullmatch(header):
            text = "#include <tiling/platform/platform_ascendc.h>\n"
        elif _DEVICE_HEADER.fullmatch(header):
            text = "#include <kernel_operator.h>\n"
        else:
            return False
        is_new = not path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return is_new

    def compile(self, source: Source, text: str, target: Path) -> None:
        target.with_suffix(".ii").write_bytes(os.fsencode(text))
        if (result := self._run("-c", target.with_suffix(".ii"), "-o", target)).returncode != 0:
            raise ValueError(errors.explain_compiling(os.fsdecode(result.stderr), source))

    def link(self, objects: Sequence[Path]) -> Path:
        program = self._folder / "program"
        library = ("-Wl,--no-as-needed", LIBRARY, "-Xlinker", "-rpath", "-Xlinker", LIBRARY.parent)
        if (result := self._run(*objects, *library, "-o", program)).returncode != 0:
            raise ValueError(errors.explain_linking(os.fsdecode(result.stderr)))
        return program

    def _run(self, *words: str | Path) -> "subprocess.CompletedProcess[bytes]":
        environment = os.environ | {"LC_ALL": "C"}  # Its errors are read.
        return subprocess.run([*self._command, *words], env=environment, stdin=subprocess.DEVNULL, capture_output=True)


def _as_operand(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@", "=")) else path


def _refuse_core_macros(source: Source) -> None:
    """Left undefined, they would hide a kernel's code, and what remains would pass."""
    for file in sorted(filter(os.path.isfile, source.files)):
        text = re.sub(rb"(?s)//[^\n]*|/\*.*?\*/", lambda found: b"\n" * found[0].count(b"\n"), Path(file).read_bytes())
        if match := _CORE_MACRO.search(text):
            line = text.count(b"\n", 0, match.start()) + 1
            raise ValueError(
                f"{file}:{line}: the model lacks {match[1].decode()}, since it compiles for both kinds of core at once;"
                " `if ASCEND_IS_AIC` and `if ASCEND_IS_AIV` work"
            )
