"""The control flow of bench/gpu.sh, with stand-ins for the build, the GPU and every program that it starts."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu.sh"
STEPS = ["selftest", "check", "conformance", "pytest", "benchmark", "profile", "memcheck", "synccheck", "racecheck"]

# A stand-in notes its command line. If that matches FAIL it fails, and if it matches HANG it hangs.
STAND_IN = """#!/bin/bash
line="${0##*/} $*"
echo "${line//$'\\n'/ }" >>"$CALLS"
if [[ $line =~ $INTERRUPT ]]; then kill -TERM "$(cat "$CALLS.pid")" && exec sleep 60; fi
if [[ $line =~ $HANG ]]; then echo "| a figure from before the hang |" && exec sleep 60; fi
if [[ $line =~ ^cmake\\ --build ]]; then
  mkdir -p "$2"/{python,tests/cuda,src/cuda} && echo "$PTXAS" >"$2/src/cuda/prefill_cu.o.log"
  if [[ $line == *cuda_tests* ]]; then cp "$0" "$2/tests/cuda/cuda_tests"; fi
  if [[ ! $line =~ $FAIL ]]; then touch "$2/python/_core.so"; fi
fi
if [[ $line =~ $FAIL ]]; then echo "the cause" && exit 3; fi
case $line in
  *get_device_capability*) echo "$CHIP A stand-in" ;;
  *find_spec*) echo "${CALLS%/*}/torch" ;;
  python3*gpu.py*) echo "| a figure of $3 |" ;;
esac
"""
# The real one, with a short limit for what is going to hang.
TIMEOUT = f"""#!/bin/bash
if [[ $* =~ $HANG ]]; then set -- "$1" 0.5 "${{@:3}}"; fi
exec {shutil.which("timeout")} "$@"
"""
UTILITIES = "bash cat cp cut dirname env grep gzip mkdir nproc realpath rm sed sleep tail tar tee touch"


class Run:
    def __init__(self, folder, *arguments, without=(), **variables):
        tools = folder / "bin"
        tools.mkdir()
        programs = dict.fromkeys(("cmake", "python3", "nvcc", "nvidia-smi", "ncu", "compute-sanitizer"), STAND_IN)
        for name, text in (programs | {"timeout": TIMEOUT}).items():
            if name not in without:
                (tools / name).write_text(text)
                (tools / name).chmod(0o755)
        for name in UTILITIES.split():
            (tools / name).symlink_to(shutil.which(name))
        (folder / "torch/include/ATen").mkdir(parents=True)
        (folder / "torch/include/ATen/dlpack.h").touch()
        environment = dict.fromkeys(("FAIL", "HANG", "INTERRUPT"), "^never") | {
            "CHIP": "sm_90",
            "PTXAS": "0 bytes spill",
        }
        environment |= {"PATH": str(tools), "BUILD": folder / "build", "CALLS": folder / "calls", **variables}
        environment["GOOGLETEST_SOURCE"] = folder / "none"
        command = ["bash", "-c", 'echo $$ >"$CALLS.pid" && exec "$@"', "", SCRIPT, *arguments, folder / "out"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        self.status, self.errors = done.returncode, done.stderr
        if self.status == 2:
            return
        assert sorted(os.listdir(folder / "out")) == ["logs.tar.gz", "summary.txt"]
        self.summary = (folder / "out/summary.txt").read_text()
        assert done.stdout.endswith(self.summary)
        with tarfile.open(folder / "out/logs.tar.gz") as archive:
            self.logs = {
                Path(entry.name).name: archive.extractfile(entry).read() for entry in archive if entry.isfile()
            }
        self.steps = dict(re.findall(r"^([a-z-]+) {2,}(.*)", self.summary, re.MULTILINE))
        self.calls = (folder / "calls").read_text()

    def steps_that(self, start):
        return [name for name, outcome in self.steps.items() if outcome.startswith(start)]


def test_correctness_comes_first_and_the_sanitizers_last(tmp_path):
    run = Run(tmp_path)
    expected = ["configure", "build", *(f"{step}-{kind}" for step in STEPS for kind in ("cuda", "hopper"))]
    expected.insert(expected.index("pytest-cuda"), "few-sms-hopper")
    assert (run.status, run.steps_that("ok")) == (0, expected)
    assert {f"{name}.log" for name in expected} <= {*run.logs}
    assert "| a figure of cuda |\n| a figure of cuda:hopper |" in run.summary
    assert "WARNING" not in run.summary


def test_a_bare_machine_skips_what_it_lacks_and_goes_on(tmp_path):
    run = Run(tmp_path, without=["ncu"], FAIL="probe|tvm_ffi", PTXAS="8 bytes spill stores")
    assert run.status == 0
    assert run.steps_that("skipped: there is no GoogleTest") == [
        "conformance-cuda",
        "conformance-hopper",
        "few-sms-hopper",
    ]
    assert run.steps_that("skipped: there is no ncu") == ["profile-cuda", "profile-hopper"]
    assert re.search("compute-sanitizer --tool racecheck .* selftest --device cuda:hopper --alone", run.calls)
    assert re.search("-DFOURSTROKE_ALLOW_SPILLS=ON .* -DFOURSTROKE_TESTS=OFF -DFOURSTROKE_DLPACK_INCLUDE", run.calls)
    assert (tmp_path / "build/dlpack/dlpack/dlpack.h").exists()
    assert "WARNING: ptxas reports spills or serialized products in prefill_cu.o.log" in run.summary


def test_a_hang_loses_only_its_own_figures(tmp_path):
    run = Run(tmp_path, HANG="gpu.py --backend cuda$")
    assert (run.status, run.steps_that("TIMED OUT"), run.steps_that("skipped")) == (1, ["benchmark-cuda"], [])
    assert "| a figure from before the hang |\n| a figure of cuda:hopper |" in run.summary


def test_a_backend_that_keeps_hanging_is_dropped(tmp_path):
    run = Run(tmp_path, HANG="cuda:hopper")
    assert run.steps_that("TIMED OUT") == ["selftest-hopper", "check-hopper"]
    assert run.steps_that("ok")[2:] == [f"{step}-cuda" for step in STEPS]


def test_a_failure_is_reported_and_the_rest_goes_on(tmp_path):
    run = Run(tmp_path, FAIL="selftest --device cuda ")
    assert (run.status, run.steps_that("FAILED with status 3")) == (1, ["selftest-cuda"])
    assert run.logs["selftest-cuda.log"] == b"the cause\n"
    assert run.steps["racecheck-hopper"].startswith("ok")


def test_a_failure_to_configure_still_leaves_a_summary(tmp_path):
    run = Run(tmp_path, FAIL="FOURSTROKE_CUDA")
    assert (run.status, [*run.steps], run.logs["configure.log"]) == (1, ["configure"], b"the cause\n")


def test_without_the_module_the_cpp_tests_still_run(tmp_path):
    (tmp_path / "build/python").mkdir(parents=True)
    (tmp_path / "build/python/_core.so").touch()
    run = Run(tmp_path, "--steps", "check,conformance-cuda", FAIL="cmake --build")
    assert (run.status, run.steps_that("ok")) == (1, ["configure", "conformance-cuda"])
    assert run.steps_that("skipped: the Python module was not built") == ["check-cuda", "check-hopper"]


def test_an_interruption_still_leaves_a_summary(tmp_path):
    run = Run(tmp_path, INTERRUPT="-m pytest")
    assert (run.status, [*run.steps.items()][-1]) == (1, ("pytest-cuda", "INTERRUPTED"))


def test_nothing_starts_once_the_budget_is_spent(tmp_path):
    run = Run(tmp_path, BUDGET="4")
    assert (run.status, run.steps) == (1, {"configure": "OUT OF TIME: not started"})


def test_another_chip_skips_the_hopper_steps(tmp_path):
    run = Run(tmp_path, "--steps", "benchmark", CHIP="sm_80")
    assert (run.status, run.steps_that("skipped: the GPU is not sm_90")) == (0, ["benchmark-hopper"])


@pytest.mark.parametrize(("arguments", "message"), [(["--steps", "bench"], "no step bench"), (["--fast"], "no option")])
def test_a_wrong_name_is_refused_before_anything_starts(tmp_path, arguments, message):
    run = Run(tmp_path, *arguments)
    assert run.status == 2 and message in run.errors
    assert not (tmp_path / "build").exists()
