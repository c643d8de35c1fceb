"""Where the CPU kernels cannot run, so that a model has to do without what the adapter builds on them."""

import torch
from transformers.utils.import_utils import is_torchdynamo_exporting

from fourstroke.torch._limits import DTYPES


def why_not_here(device: torch.device | str, dtype: torch.dtype) -> str | None:
    if (kind := torch.device(device).type) != "cpu":
        return f"tensors on {kind}"
    if dtype not in DTYPES:
        return str(dtype).removeprefix("torch.")
    if torch.jit.is_tracing() or is_torchdynamo_exporting() or torch.onnx.is_in_onnx_export():  # type: ignore[attr-defined, no-untyped-call]
        return "an export, which has to run without Fourstroke"
    return None
