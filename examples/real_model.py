"""Captures q, k and v inside a pretrained model, runs `fourstroke run` on them, and compares with the model's result.

pip install '.[transformers]'
python examples/real_model.py [--model NAME] [--layer N] [--tokens N] [--text FILE] [--dtype bfloat16]
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Both results are rounded, and in 16 bits PyTorch rounds the softmax weights as well.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10}


@dataclass(frozen=True)
class Capture:
    """One layer's causal attention, after the rotary embedding. All four tensors are [1, tokens, heads, width]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    scale: float


def sample_text() -> str:
    """Prose that every Python installation has: chapters of the language reference."""
    return "\n".join(topics[chapter] for chapter in ("objects", "execmodel", "types", "specialnames"))


def capture(
    name: str = MODEL, text: str | None = None, tokens: int = 1024, dtype: torch.dtype = torch.float32
) -> list[Capture]:
    """Every layer of a model with plain causal attention, on the first `tokens` tokens of `text`."""
    layers = []

    def record(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        out, weights = sdpa_attention_forward(module, q, k, v, mask, **options)
        inputs = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
        layers.append(Capture(*inputs, out.contiguous(), options.get("scaling") or q.shape[-1] ** -0.5))
        return out, weights

    transformers.AttentionInterface.register("recorded", record)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="recorded", dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    length = min(tokens, model.config.max_position_embeddings)
    ids = tokenizer(text or sample_text(), truncation=True, max_length=length, return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids, use_cache=False)
    return layers


def run_command(layer: Capture, folder: Path) -> torch.Tensor:
    inputs, output = folder / "layer.safetensors", folder / "out.safetensors"
    safetensors.torch.save_file({"q": layer.q, "k": layer.k, "v": layer.v}, inputs)
    arguments = ["run", str(inputs), "--causal", "--scale", repr(layer.scale), "-o", str(output)]
    print("$ fourstroke", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "fourstroke", *arguments], check=True)
    return safetensors.torch.load_file(output)["out"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--layer", type=int, help="default: the middle one")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: part of Python's language reference")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    args = parser.parse_args(argv)

    text = args.text.read_text("utf-8") if args.text else None
    layers = capture(args.model, text, args.tokens, getattr(torch, args.dtype))
    index = len(layers) // 2 if args.layer is None else args.layer
    if not 0 <= index < len(layers):
        parser.error(f"--layer is {index}; the model has layers 0 to {len(layers) - 1}")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = run_command(layers[index], Path(folder)).double(), layers[index].out.double()

    difference = float((ours - theirs).norm() / theirs.norm())
    matches = difference <= TOLERANCES[args.dtype]
    verdict = "Matches" if matches else "DIFFERS FROM"
    print(f"\n{verdict} layer {index} of {args.model}: relative L2 difference {difference:.1e}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
