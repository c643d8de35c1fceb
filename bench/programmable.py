"""Times flex_attention and key_mass against their targets, and prints a Markdown table.

pip install '.[torch]'
python bench/programmable.py [CASE...] [--rounds N]

PyTorch's compiled FlexAttention needs a C++ compiler. The figure for memory needs Linux.
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import fourstroke as fs
import torch
from fourstroke._tools.bench.footprint import status_bytes
from fourstroke._tools.bench.rounds import interleave, seconds_of
from fourstroke.torch import flex_attention
from torch.nn.attention import flex_attention as pytorch

TOKENS, HEADS, HEAD_DIM, SIDE = 4096, 4, 64, 64


class Race(NamedTuple):
    ours: Callable[[], Any]
    rival: Callable[[], Any]
    rival_name: str
    target: float  #: The least of the rival's time over ours.
    same_result: bool = True


def qkv(requires_grad: bool = False) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(1, HEADS, TOKENS, HEAD_DIM, dtype=torch.bfloat16).requires_grad_(requires_grad) for _ in "qkv"]


def masked(mask_mod: Callable[..., Any]) -> Race:
    inputs, mask = qkv(), pytorch.create_block_mask(mask_mod, None, None, TOKENS, TOKENS, "cpu")
    compiled = torch.compile(pytorch.flex_attention, dynamic=False)
    ours, rival = (functools.partial(f, *inputs, block_mask=mask) for f in (flex_attention, compiled))
    return Race(ours, rival, "PyTorch's compiled FlexAttention", 3)


def documents() -> Race:
    document = torch.repeat_interleave(torch.arange(8), torch.tensor([700, 300, 512, 900, 184, 450, 650, 400]))
    return masked(lambda b, h, i, j: (document[i] == document[j]) & (j <= i))


def neighbourhood() -> Race:
    def near(mine: Any, other: Any) -> Any:
        return (mine.clamp(3, SIDE - 4) - other).abs() <= 3

    return masked(lambda b, h, i, j: near(i // SIDE, j // SIDE) & near(i % SIDE, j % SIDE))


def built_in(score_mod: Callable[..., Any], **options: Any) -> Race:
    inputs = qkv()
    rival = functools.partial(fs.attention, *inputs, layout="bhsd", **options)
    return Race(functools.partial(flex_attention, *inputs, score_mod), rival, "our built-in option", 0.75)


def alibi() -> Race:
    slopes = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)
    return built_in(lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(), alibi_slopes=slopes)


def softcap() -> Race:
    return built_in(lambda s, b, h, i, j: 30 * torch.tanh(s / 30), softcap=30)


def learned_bias() -> tuple[list[torch.Tensor], Callable[[], Any]]:
    """The table, q, k, v and d_out, and both passes on them."""
    inputs, table = qkv(requires_grad=True), torch.randn(HEADS, 2 * TOKENS - 1, requires_grad=True)
    d_out = torch.randn_like(inputs[0])

    def both_passes() -> Any:
        out = flex_attention(*inputs, lambda s, b, h, i, j: s + table[h, i - j + TOKENS - 1])
        return torch.autograd.grad(out, [*inputs, table], d_out)[0]

    return [table, *inputs, d_out], both_passes


def relative_bias() -> Race:
    """The rival is not charged for building the full bias, or for summing its gradient into the table's."""
    (table, *inputs, d_out), ours = learned_bias()
    bias = table.detach().unfold(1, TOKENS, 1).flip(2)[None].contiguous().requires_grad_()

    def rival() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, bias)
        return torch.autograd.grad(out, [*inputs, bias], d_out)[0]

    return Race(ours, rival, "SDPA with the full bias", 2)


def key_mass() -> Race:
    q, k, v = qkv()
    forward = functools.partial(fs.attention, q, k, v, layout="bhsd", causal=True)
    return Race(
        functools.partial(fs.key_mass, q, k, layout="bhsd", causal=True), forward, "a forward pass", 2 / 3, False
    )


RACES = {race.__name__: race for race in (documents, neighbourhood, alibi, softcap, relative_bias, key_mass)}


def run(name: str, rounds: int) -> str:
    race = RACES[name]()
    ours, theirs = race.ours().float(), race.rival().float()
    if race.same_result and not (ours - theirs).norm() < 2e-2 * theirs.norm():
        sys.exit(f"{name}: the results differ")
    if not race.same_result and not torch.allclose(ours.sum(-1), torch.tensor(float(TOKENS))):
        sys.exit(f"{name}: the weights do not add up")
    own, other = interleave([functools.partial(seconds_of, call) for call in (race.ours, race.rival)], rounds)
    ratio = median(b / a for a, b in zip(own, other, strict=True))
    times = f"{1e3 * median(own):.1f} | {race.rival_name} | {1e3 * median(other):.1f}"
    return f"| {name} | {times} | {ratio:.2f} | {race.target:.2f} |"


def first_call() -> None:
    """Needs a process that has made no call yet."""
    _, both_passes = learned_bias()
    small = torch.ones(1, requires_grad=True)
    torch.autograd.grad(small * 2, small, small.detach())  # PyTorch imports much on its first backward pass.
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    elapsed = seconds_of(both_passes)
    gradients = 3 * HEADS * TOKENS * HEAD_DIM * 2
    extra = (status_bytes("VmHWM") - before - gradients) / 1e6
    print(f"First call, both passes of relative_bias: {elapsed:.2f} s, {extra:.0f} MB beyond inputs and gradients.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=[*RACES, "first_call"], help=f"of {', '.join(RACES)}, first_call")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.cases) - {*RACES, "first_call"}:
        parser.error(f"no case is called {unknown.pop()}")
    if args.cases == ["first_call"]:
        return first_call()
    print("| case | ours, ms | rival | its ms | its time over ours | target |\n|---|---:|---|---:|---:|---:|")
    for name in args.cases:
        if name == "first_call":
            print(flush=True)
            subprocess.run([sys.executable, __file__, name], check=True)
        else:
            print(run(name, args.rounds), flush=True)
    print(f"Path {fs.info()['isa']}, {fs.get_num_threads()} threads, PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
