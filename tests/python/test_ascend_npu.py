"""The backend "ascend": our real host code and driver library, with the model in the place of the board."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fourstroke as fs
import mock_cann
import numpy as np
import pytest
from fourstroke._tools.check.model import HEADERS

pytestmark = pytest.mark.skipif(not mock_cann.AVAILABLE, reason="needs CMake and the model's library")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """The environment of a machine with a 910B4, on which the driver has been built as the manual says."""
    folder = tmp_path_factory.mktemp("board")
    environment = mock_cann.install(folder / "cann", "ascend-910b4")
    build = folder / "build"
    for command in (
        ["-S", HEADERS.parent / "driver", "-B", build, "-DFOURSTROKE_ASCEND_CHIP=910b4"],
        ["--build", build],
    ):
        subprocess.run([mock_cann.CMAKE, *command], env=environment, check=True)
    return environment | {"FOURSTROKE_ASCEND_LIBRARY": str(build / "libfourstroke_ascend.so")}


def why_unavailable(environment):
    code = "import fourstroke as fs; print(fs.info()['backends'][-1]['unavailable'])"
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, capture_output=True, text=True
    ).stdout


def test_calls_on_the_board_are_right_and_race_with_nothing(board, tmp_path):
    record = tmp_path / "record"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_npu.py"]
    subprocess.run(command, env=board | {"FOURSTROKE_MODEL_RECORD": str(record)}, check=True)
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    assert [hazard for line in lines for hazard in line.get("hazards", [])] == []
    assert (
        max(line["launch"]["blocks"] for line in lines if "attention" in line.get("launch", {}).get("kernel", "")) == 20
    )


def test_a_driver_for_the_other_architecture_is_refused(board):
    assert why_unavailable(board).strip() in ("", "None")
    assert "built for architecture 2201" in why_unavailable(board | {"FOURSTROKE_MODEL_TARGET": "ascend-950pr"})


@pytest.mark.skipif("FOURSTROKE_ASCEND_LIBRARY" in os.environ, reason="this machine has a driver")
def test_without_a_driver_the_error_says_what_is_missing():
    x = np.ones((1, 4, 1, 16), np.float16)
    with pytest.raises(ValueError, match="backend 'ascend' cannot run here: it needs libfourstroke_ascend"):
        fs.attention(x, x, x, backend="ascend")
