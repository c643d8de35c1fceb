"""The flags that describe a problem: its sizes, and the options of attention() that are plain numbers."""

import argparse
import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

import fourstroke as fs
from fourstroke._tools.cli import spellings
from fourstroke._tools.cli.model_config import Layer, Model, read_model
from fourstroke._tools.cli.spellings import count
from fourstroke._tools.workload import DTYPES, Shape

_SIZES = {
    "batch": "default: 1",
    "heads": "query heads; default: 32",
    "kv_heads": "default: as many as --heads if that is given, else 8",
    "q_len": "default: --seq-len, else --kv-len, else 2048",
    "kv_len": "default: --seq-len, else --q-len",
    "head_dim": "default: 128",
    "v_head_dim": "default: --head-dim",
}
#: What other tools call the same flags. --help leaves them out.
_ALIASES = {
    "batch": ("batch-size",),
    "heads": ("num-heads", "num-attention-heads"),
    "kv_heads": ("num-kv-heads", "num-key-value-heads"),
    "kv_len": ("context", "context-length"),
    "seq_len": ("seqlen", "seq-length"),
    "window": ("sliding-window", "window-size"),
}
_OPTIONS = ("layout", "causal", "q_offset", "window", "keep_first", "chunk", "scale", "softcap")


class Described(NamedTuple):
    shape: Shape
    options: dict[str, Any]  #: For attention(), but without Shape.layout_options().
    notes: list[str]


def _add(group: Any, name: str, **keywords: Any) -> None:
    flag = name.replace("_", "-")
    group.add_argument(f"--{flag}", **keywords)
    others = {spelled for alias in (flag, *_ALIASES.get(name, ())) for spelled in (alias, alias.replace("-", "_"))}
    for other in sorted(others - {flag}):
        group.add_argument(f"--{other}", **keywords | {"dest": name, "help": argparse.SUPPRESS})


def add_sizes(group: Any, *, several_lengths: bool = False) -> None:
    """The flags that `bench` has too."""
    add = functools.partial(_add, group)
    add("model", help="the attention of a model: its name on Hugging Face, its folder or its config.json")
    add("layer", type=count, metavar="N", help="which layer of --model, from 0")
    add("mla", choices=("absorbed", "expanded"), help="the form of --model's latent attention; default: the cheaper")
    add("seq_len", type=count, metavar="N", nargs="+" if several_lengths else None, help="tokens, such as 8192 or 8k")
    for name, default in _SIZES.items():
        add(name, type=count, metavar="N", help=default)
    add("v_in_k", action="store_true", default=None, help="V is K's first columns, as in absorbed MLA")


def add_position_rules(group: Any) -> None:
    """The flags that `bench` has too."""
    add = functools.partial(_add, group)
    add("causal", action="store_true", default=None, help="a query sees no key after its position")
    add(
        "window", type=spellings.window, metavar="W", help="the last W positions; or LEFT,RIGHT, ends included; or none"
    )
    add("chunk", type=count, metavar="N", help="a query sees only its own chunk of N positions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_argument_group("shape", "By default, one layer of Llama 3 8B over 2048 tokens.")
    add_sizes(sizes)
    sizes.add_argument("--dtype", type=spellings.dtype, choices=DTYPES, help="default: bfloat16")

    options = parser.add_argument_group("options", "As the keywords of fourstroke.attention().")
    add = functools.partial(_add, options)
    add("layout", type=spellings.layout, choices=("bshd", "bhsd", "thd"), help="default: bshd")
    add_position_rules(options)
    add("q_offset", type=int, metavar="N", help="the first query's position; default: keys - queries")
    add("keep_first", type=count, metavar="N", help="leading keys visible outside the window")
    add("scale", type=float, metavar="X", help="default: 1 / sqrt(head width)")
    add("softcap", type=float, metavar="X", help="a score s becomes X tanh(s / X)")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """dict(args.overrides) is then what plan() takes."""
    parser.add_argument(
        "--set",
        dest="overrides",
        type=spellings.setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a decision, by its name in the plan's JSON; may be repeated",
    )


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def given_sizes(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, "model", "layer", "mla", "seq_len", *_SIZES, "v_in_k", "dtype")


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for attention() that the user has set."""
    return _given(args, *_OPTIONS)


def given_model(args: argparse.Namespace) -> Model | None:
    if args.model is None:
        for name in _given(args, "layer", "mla"):
            raise ValueError(f"--{name} needs --model")
        return None
    model = read_model(args.model)
    if args.layer is not None and args.layer not in model.layers:
        raise ValueError(f"--layer is {args.layer}; the layers with attention are {_listed(list(model.layers))}")
    return model


def describe(args: argparse.Namespace, model: Model | None) -> Described:
    """Flags go before the model, and that before the defaults."""
    sizes, options, notes = _given(args, *_SIZES, "v_in_k", "dtype"), read_options(args), []
    lengths = _given(args, "seq_len", "kv_len", "q_len")
    sizes.setdefault("q_len", next(iter(lengths.values()), 2048))
    sizes.setdefault("kv_len", lengths.get("seq_len", sizes["q_len"]))
    if model:
        number = min(model.layers) if args.layer is None else args.layer
        layer = model.layers[number]
        absorbed = _is_absorbed(layer, sizes, args.mla)
        sizes = _sizes_of(layer, absorbed) | {"dtype": model.dtype or "bfloat16"} | sizes
        options = {name: value for name in ("window", "chunk") if (value := getattr(layer, name))} | options
        notes = _notes(model, number, absorbed, options)
    sizes.setdefault("batch", 1)
    sizes.setdefault("kv_heads", sizes.get("heads", 8))
    sizes.setdefault("heads", 32)
    sizes.setdefault("head_dim", 128)
    sizes.setdefault("v_head_dim", sizes["head_dim"])
    if sizes["batch"] > 2**24:
        raise ValueError(f"--batch is {sizes['batch']}; expected at most 2^24")
    return Described(Shape(**sizes, layout=args.layout or "bshd"), options, notes)


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX begins with its own size, and has the total at byte 8.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_runnable(sizes: Shape, options: dict[str, Any]) -> None:
    """Refuses a bad problem before its data is made."""
    q, k, v = sizes.placeholders()
    needed = q.nbytes + k.nbytes + (0 if sizes.v_in_k else v.nbytes) + q[..., :1].nbytes * sizes.v_head_dim
    if needed > (memory := _physical_memory()):
        raise ValueError(f"q, k, v and the result need {needed / 1e9:.0f} GB; this machine has {memory / 1e9:.0f} GB")
    fs.plan(q, k, v, **options)


def _is_absorbed(layer: Layer, flags: dict[str, Any], form: str | None) -> bool:
    """As in mla_attention(), the form with fewer multiplications. Flags for K and V describe the expanded one."""
    if layer.latent_dims is None:
        if form:
            raise ValueError("--mla needs a model with latent attention; this one has no kv_lora_rank")
        return False
    if form or flags.keys() & {"kv_heads", "head_dim", "v_head_dim"}:
        return form == "absorbed"
    rank, rope_dim = layer.latent_dims
    projected = layer.head_dim - rope_dim + (layer.v_head_dim or layer.head_dim)
    queries, keys = flags["q_len"], flags["kv_len"]
    return bool(queries * rank * (projected + 2 * keys) < keys * projected * (rank + queries))


def _sizes_of(layer: Layer, absorbed: bool) -> dict[str, Any]:
    if absorbed and layer.latent_dims:
        rank, rope_dim = layer.latent_dims
        return {"heads": layer.heads, "kv_heads": 1, "head_dim": rank + rope_dim, "v_head_dim": rank, "v_in_k": True}
    return {name: size for name in _SIZES if (size := getattr(layer, name, None))}


def _notes(model: Model, number: int, absorbed: bool, options: dict[str, Any]) -> list[str]:
    layer = model.layers[number]
    form = f"; MLA is {'absorbed' if absorbed else 'expanded'} here (see --mla)" if layer.latent_dims else ""
    notes = [f"layer {number} of the model has {layer}{form}"]
    notes += [f"--layer {_listed(numbers)}: {kind}" for kind, numbers in model.kinds().items() if kind != layer]
    left_out = ["--causal"] if model.causal and "causal" not in options else []
    left_out += [f"--softcap {model.softcap}"] if model.softcap and "softcap" not in options else []
    return notes + ([f"the model also has {' '.join(left_out)}, which only flags turn on"] if left_out else [])


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 5 else [*numbers[:3], "...", numbers[-1]]))
