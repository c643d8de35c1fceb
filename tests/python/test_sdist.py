"""What the source distribution holds. `make test-install` builds and installs it."""

import shutil
import tarfile
from pathlib import Path

import pytest

backend = pytest.importorskip("scikit_build_core.build")

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = ("cmake", "include", "src", "notices", "packaging", "python", "tests", "bench")
STRAY = (
    "out.safetensors",
    "build/CMakeCache.txt",
    ".venv/pyvenv.cfg",
    "python/fourstroke/_core.so",
    "python/fourstroke/__pycache__/_options.pyc",
    "tests/python/.hypothesis/examples",
    "examples/cpp/build/CMakeCache.txt",
)


def test_the_sdist_holds_every_source_and_nothing_stray(tmp_path, monkeypatch):
    tree = tmp_path / "tree"
    for folder in SOURCE_FOLDERS:
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.so"))
    for file in (ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *ROOT.glob("README.md")):
        shutil.copy(file, tree)
    sources = {file.relative_to(tree).as_posix() for file in tree.rglob("*") if file.is_file()}
    for name in STRAY:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).touch()

    monkeypatch.chdir(tree)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} == sources | {"PKG-INFO"}
