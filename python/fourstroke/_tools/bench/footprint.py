"""Peak memory beyond inputs and output, as Linux counts it for a fresh process."""

import dataclasses
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import fourstroke as fs
from fourstroke import _core
from fourstroke._options import Format
from fourstroke._tools.bench.quantized import FORMATS, Scheme
from fourstroke._tools.workload import Shape

_STATUS = Path("/proc/self/status")


def measurable() -> bool:
    return _STATUS.exists() and "VmHWM" in _STATUS.read_text()


def sizings(dtypes: Sequence[str], layout: str) -> list[tuple[Shape, Format | None]]:
    """Causal problems over 32k keys, and the format of their K and V. More heads or queries would only take longer."""
    floats = [(Shape(1, 4, 1, 32768, 32768, 128, 128, dtype, layout), None) for dtype in dtypes]
    chunk = Shape(1, 32, 8, 32, 32768, 128, 128, "bfloat16", layout)
    quantized = [(chunk, format) for format in FORMATS if chunk.dtype in dtypes]
    return [*floats, *quantized] if measurable() else []


def backward_shapes(dtypes: Sequence[str], layout: str) -> list[Shape]:
    return [Shape(1, 2, 1, 32768, 32768, 64, 64, dtype, layout) for dtype in dtypes if measurable()]


def extra_bytes(shape: Shape, kv_format: Format | None = None, backward: bool = False) -> int:
    threads = fs.get_num_threads()
    request = json.dumps(
        {"shape": dataclasses.asdict(shape), "format": kv_format, "backward": backward, "threads": threads}
    )
    return int(subprocess.run([sys.executable, "-m", __name__, request], stdout=subprocess.PIPE, check=True).stdout)


def status_bytes(field: str) -> int:
    """VmRSS is this process's resident memory, and VmHWM its peak."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) * 1024


def _measure_here(shape: Shape, kv_format: Format | None) -> int:
    # Nothing is freed before the call: the peak so far would then hide the call's.
    q, *floats = shape.random()
    k, v = (
        Scheme(kv_format).quantize(cache, role, shape.layout) if kv_format else cache
        for cache, role in zip(floats, "kv", strict=True)
    )
    out = np.ones((*q.shape[:-1], shape.v_head_dim), q.dtype)  # Zeros would not be resident yet.
    before = status_bytes("VmRSS")
    fs.attention(q, k, v, out=out, causal=True, **shape.layout_options())
    return status_bytes("VmHWM") - before


def _measure_backward_here(shape: Shape) -> int:
    """The gradients count as output."""
    tensors, options = shape.random(), {"causal": True, **shape.layout_options()}
    out, lse = fs.attention(*tensors, return_lse=True, **options)
    d_out = np.ones_like(out)
    before = status_bytes("VmRSS")
    gradients = _core.attention_backward(*tensors, out, lse, d_out, None, False, options)
    return status_bytes("VmHWM") - before - sum(int(gradient.nbytes) for gradient in gradients[:3])


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    fs.set_num_threads(request["threads"])
    shape = Shape(**request["shape"])
    print(_measure_backward_here(shape) if request["backward"] else _measure_here(shape, request["format"]))
