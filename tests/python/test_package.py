"""What an installed package holds and does on every system. The release workflow runs this on each wheel."""

import ctypes
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import fourstroke as fs
import numpy as np
import pytest
from oracle import normal

PACKAGE = Path(fs.get_include()).parent


def command(*words):
    return subprocess.run([sys.executable, "-m", "fourstroke", *words], capture_output=True, text=True, timeout=300)


def test_the_c_library_has_every_function_of_its_header():
    library = ctypes.CDLL(fs.get_library_path())
    declared = re.findall(r"^FOURSTROKE_API [^(]*?(\w+)\(", (PACKAGE / "include/fourstroke/c.h").read_text(), re.M)
    assert len(declared) > 10
    assert [name for name in declared if not hasattr(library, name)] == []
    library.fourstroke_version.restype = library.fourstroke_last_error.restype = ctypes.c_char_p
    assert library.fourstroke_version().decode() == fs.__version__
    assert library.fourstroke_set_num_threads(0) == 1
    assert b"number of threads" in library.fourstroke_last_error()


def test_it_has_every_notice_that_their_list_names():
    try:
        distribution = importlib.metadata.distribution("fourstroke")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the installed package")
    names = re.findall(r"\]\((.+?)\)", distribution.read_text("licenses/notices/README.md"))
    assert "nanobind.txt" in names
    assert [
        name for name in names if "copyright" not in distribution.read_text(f"licenses/notices/{name}").lower()
    ] == []


@pytest.mark.skipif(not (PACKAGE / "libgomp.so.1").exists(), reason="needs the wheel of `make wheel`")
def test_no_library_is_looked_for_where_the_wheel_was_built():
    for library in PACKAGE.rglob("*.so*"):
        paths = re.findall(r"R(?:UN)?PATH\s+(.*)", subprocess.check_output(["objdump", "-p", library], text=True))
        assert all(path.startswith("$ORIGIN") for line in paths for path in line.split(":")), library


def test_run_reads_and_writes_files(tmp_path):
    q, k, v = normal(3, 1, 40, 2, 16)
    np.savez(tmp_path / "in.npz", q=q, k=k, v=v)
    done = command("run", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "out.npz") as written:
        np.testing.assert_array_equal(written["out"], fs.attention(q, k, v))


def test_exec_passes_on_the_arguments_and_the_exit_code_and_reports_once(tmp_path):
    script = tmp_path / "program.py"
    script.write_text("import subprocess, sys; subprocess.run([sys.executable, '-c', '']); print(sys.argv[1]); exit(7)")
    done = command("exec", script, "two words")
    assert (done.returncode, done.stdout) == (7, "two words\n")
    assert done.stderr == "fourstroke: took 0 attention calls, and left 0\n"
