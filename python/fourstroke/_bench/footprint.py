"""Peak memory beyond inputs and output, as Linux counts it for a fresh process."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import fourstroke as fs
from fourstroke._workload import Shape

GOAL_BYTES = 16_000_000
_STATUS = Path("/proc/self/status")


def measurable() -> bool:
    return _STATUS.exists() and "VmHWM" in _STATUS.read_text()


def causal_32k(dtype: str, layout: str) -> Shape:
    """One KV group of Llama 3 8B. The other seven would only take longer."""
    return Shape(1, 4, 1, 32768, 32768, 128, 128, dtype, layout)


def extra_bytes(shape: Shape) -> int:
    request = json.dumps({"shape": dataclasses.asdict(shape), "threads": fs.get_num_threads()})
    return int(subprocess.run([sys.executable, "-m", __name__, request], stdout=subprocess.PIPE, check=True).stdout)


def _status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) * 1024


def _measure_here(shape: Shape) -> int:
    q, k, v = shape.random()
    out = np.ones((*q.shape[:-1], shape.v_head_dim), q.dtype)  # Zeros would not be resident yet.
    before = _status_bytes("VmRSS")
    fs.attention(q, k, v, out=out, causal=True, **shape.layout_options())
    return _status_bytes("VmHWM") - before


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    fs.set_num_threads(request["threads"])
    print(_measure_here(Shape(**request["shape"])))
