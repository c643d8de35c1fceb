"""Views between torch_npu's layouts and attention()'s, [B, S, N, D] and [T, N, D].

A layout spells a tensor's axes: Batch, Sequence, heads (N), head_dim (D), H = N * D, and the Tokens of all sequences.
"""

import torch
from torch import Tensor

from fourstroke.torch._errors import InvalidArguments
from fourstroke.torch_npu._checks import check_sizes, check_tensor, wrong_shape


def _axes(layout: str) -> tuple[str, str]:
    """The layout's axes with all of them written out, and attention()'s."""
    return "BNSD" if layout == "NSD" else layout.replace("H", "ND"), "TND" if "T" in layout else "BSND"


def _permuted(x: Tensor, axes: str, wanted: str) -> Tensor:
    return x if axes == wanted else x.permute([axes.index(axis) for axis in wanted])


def check_rank(name: str, x: Tensor, layout: str) -> None:
    check_tensor(name, x)
    if x.ndim != len(layout):
        raise wrong_shape(name, x, f"[{', '.join(layout)}], as input_layout says")


def split_heads(name: str, x: Tensor, layout: str, heads: int, source: str) -> Tensor:
    """A view of x for attention(). `source` is the argument that the number of heads comes from."""
    check_rank(name, x, layout)
    if heads < 1:
        raise InvalidArguments(f"{source} is {heads}; expected 1 or more")
    if "H" in layout and x.shape[-1] % heads == 0:
        x = torch.unflatten(x, -1, (heads, x.shape[-1] // heads))
    elif "H" in layout or x.shape[layout.index("N")] != heads:
        raise wrong_shape(name, x, f"[{', '.join(layout)}] with {heads} heads, as {source} says")
    return _permuted(x[None] if layout == "NSD" else x, *_axes(layout))


def split_pages(name: str, x: Tensor, heads: int, block_size: int) -> Tensor:
    """A pool as [pages, block_size, N, D]. Its own rank says how it is laid out, whatever input_layout is."""
    check_tensor(name, x)
    if block_size < 1:
        raise InvalidArguments(f"block_size is {block_size}; with a block_table, expected the tokens in a page")
    if x.ndim == 5:
        raise InvalidArguments(f"{name} has 5 axes; fourstroke.torch_npu does not support pages in the NZ format")
    if x.ndim not in (3, 4) or x.shape[-2] != block_size:
        raise wrong_shape(
            name, x, f"[pages, block_size, H] or [pages, N, block_size, D], where block_size is {block_size}"
        )
    return split_heads(name, x, "BSH" if x.ndim == 3 else "BNSD", heads, "num_key_value_heads")


def check_operands(q: Tensor, k: Tensor, v: Tensor, paged: bool = False) -> None:
    """attention() would advise another `layout`, which these functions do not have."""
    if q.shape[-2] % k.shape[-2]:
        raise InvalidArguments(f"query has {q.shape[-2]} heads; expected a multiple of the {k.shape[-2]} of key")
    batch = len(k) if paged or q.ndim == 3 else len(q)
    check_sizes("key", k, (batch, *k.shape[1:-1], q.shape[-1]), "as query has")
    check_sizes("value", v, (*k.shape[:-1], v.shape[-1]), "as key has")


def empty_result(q: Tensor, head_dim: int, layout: str) -> Tensor:
    """Memory for attention() to write, in such an order that laid_out() has nothing to copy."""
    theirs, ours = _axes(layout)
    sizes = dict(zip(ours, (*q.shape[:-1], head_dim), strict=True))
    return _permuted(q.new_empty([sizes[axis] for axis in theirs]), theirs, ours)


def laid_out(out: Tensor, layout: str) -> Tensor:
    theirs, ours = _axes(layout)
    out = _permuted(out, ours, theirs).contiguous()
    return out.flatten(-2) if "H" in layout else out[0] if layout == "NSD" else out
