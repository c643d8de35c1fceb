"""PyTorch's scaled_dot_product_attention, in each form that may be its fastest."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import fourstroke as fs
from fourstroke._bench.problem import Form, Problem
from fourstroke._bench.trial import Call
from fourstroke._workload import Tensor

version = str(torch.__version__)


def to_torch(array: Tensor) -> torch.Tensor:
    """A view. NumPy's bfloat16 crosses over as integers."""
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: torch.Tensor) -> Tensor:
    return tensor.float().numpy()


def forms(problem: Problem) -> dict[str, Callable[[], Form]]:
    torch.set_num_threads(fs.get_num_threads())
    shape = problem.shape
    if shape.v_in_k:
        # Its fused kernel needs one width for K and V, so it may pay to compute columns that nobody wants.
        return {
            "heads folded": lambda: _form(problem, "bhsd", folded=True),
            "heads folded, V as wide as K": lambda: _form(problem, "bhsd", folded=True, wide_v=True),
        }
    # Folding turns is_causal into a mask, which it cannot skip tiles by.
    folded = problem.group > 1 and (problem.decoding or not problem.causal)
    prefix = "heads folded, " if folded else "enable_gqa, " if problem.group > 1 else ""
    return {prefix + layout: functools.partial(_form, problem, layout, folded) for layout in ("bhsd", "bshd")}


def _form(problem: Problem, layout: str, folded: bool, wide_v: bool = False) -> Form:
    shape = problem.shape

    def heads_first(array: Tensor) -> torch.Tensor:
        return to_torch(array if layout == "bhsd" else array.swapaxes(1, 2))

    q = to_torch(problem.folded_q()) if folded else heads_first(problem.arranged(problem.q, layout))
    options: dict[str, Any] = {"enable_gqa": True} if problem.group > 1 and not folded else {}
    if problem.causal and not problem.window and shape.q_len == shape.kv_len and not folded:
        options["is_causal"] = True
    elif problem.causal:
        # Additive and in q's type, or it would convert the mask in every call.
        visible = torch.from_numpy(np.tile(problem.visible(), (problem.group if folded else 1, 1)))
        options["attn_mask"] = torch.zeros(visible.shape, dtype=q.dtype).masked_fill_(~visible, -torch.inf)

    def bind(k: Tensor, v: Tensor | None = None) -> Call:
        v = v if v is not None else k if wide_v else k[..., : shape.v_head_dim]
        attend = torch.nn.functional.scaled_dot_product_attention
        return functools.partial(attend, q, heads_first(k), heads_first(v), **options)

    return Form(problem.caches(layout), bind, lambda out: problem.unfolded(to_numpy(out)))
