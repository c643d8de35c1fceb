"""Times generate() of transformers after a long prompt, against "sdpa", and measures what a quantized cache costs.

    python bench/generate.py [speed] [perplexity] [--dtype D] [--tokens N] [--rounds N]

The prompt is computed once, and each contender generates from its own copy of that cache. Each round runs every
contender once, and every other round runs backwards. It exits with 1 if their logits disagree.
"""

import argparse
import copy
import functools
import sys
import time
from statistics import median
from typing import NamedTuple

import torch
import transformers
from fourstroke._tools.bench.rounds import interleave
from fourstroke.transformers import Cache
from model_jobs import DECODER, real_tokens, run


class Step(NamedTuple):
    seconds: float
    cache_seconds: float  #: Those of them that cache.update() takes.
    first_logits: torch.Tensor


def load(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=dtype, attn_implementation="fourstroke")


def text(tokens):
    return torch.tensor([real_tokens(DECODER)[:tokens]])


def new_cache(model, format):
    return Cache(model.config, k_format=format, v_format=format)


class Stopwatch(transformers.StoppingCriteria):
    """generate() calls it after each token."""

    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores, **_):
        self.times.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool)


def generate(model, ids, implementation, cache, new_tokens):
    """The mean of the steps after the first."""
    model.set_attn_implementation(implementation)
    cache, watch, updates = copy.deepcopy(cache), Stopwatch(), []

    def timed(*arguments, update=cache.update, **keywords):
        start = time.perf_counter()
        states = update(*arguments, **keywords)
        updates.append(time.perf_counter() - start)
        return states

    cache.update = timed
    settings = {"max_new_tokens": new_tokens + 1, "min_new_tokens": new_tokens + 1, "do_sample": False}
    settings |= {"stopping_criteria": [watch], "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **settings).logits[0]
    seconds, cache_seconds = watch.times[-1] - watch.times[0], sum(updates[len(cache.layers) :])
    return Step(seconds / new_tokens, cache_seconds / new_tokens, logits)


def speed(args):
    model, ids = load("float32"), text(args.tokens)
    # Without bfloat16 instructions, PyTorch's linear layers would take many minutes for the prompt in that type.
    prompt = model(ids[:, :-1], logits_to_keep=1).cache
    model = load(args.dtype)
    caches = {"default": transformers.DynamicCache(config=model.config), "Cache": new_cache(model, None)}
    caches["Cache in q8_0"] = new_cache(model, "q8_0")
    for cache in caches.values():
        for number, layer in enumerate(prompt.layers):
            cache.update(layer.keys.to(model.dtype), layer.values.to(model.dtype), number)
    pairs = [("sdpa", "default"), *(("fourstroke", name) for name in caches)]
    jobs = [
        functools.partial(generate, model, ids, attention, caches[name], args.new_tokens) for attention, name in pairs
    ]
    readings = interleave(jobs, args.rounds)
    print(f"\ngenerate: {args.dtype}, after {args.tokens} tokens; threads: {torch.get_num_threads()}")
    rival, errors = readings[0], []
    expected = rival[0].first_logits
    for pair, own in zip(pairs, readings, strict=True):
        ratio = median(theirs.seconds / ours.seconds for theirs, ours in zip(rival, own, strict=True))
        rate = 1 / median(step.seconds for step in own)
        share = median(step.cache_seconds / step.seconds for step in own)
        errors.append(((own[0].first_logits - expected).norm() / expected.norm()).item())
        figures = f"{rate:5.1f} tokens/s  {ratio:5.2f}x  {share:5.1%} in the cache  logits differ by {errors[-1]:.0e}"
        print(f"  {', '.join(pair):28} {figures}")
    *plain, quantized = errors
    return max(plain) < (1e-4 if args.dtype == "float32" else 0.1) and quantized < 0.1


def perplexity(args):
    """In float32, so that only the cache rounds."""
    model, ids = load("float32"), text(min(args.tokens, 1024))
    print(f"\nperplexity on {ids.shape[1]} tokens of Python source")
    for format in (None, "q8_0", "int8", "q4_0"):
        cache = new_cache(model, format)
        loss = model(ids, labels=ids, cache=cache).loss
        in_bfloat16 = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)
        print(f"  {format or 'float32':8} {loss.exp():8.4f}  {cache.nbytes / in_bfloat16:6.1%} of bfloat16's memory")
    return True


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16")
    parser.add_argument("--tokens", type=int, default=7168, help="of the prompt; default: 7168")
    parser.add_argument("--new-tokens", type=int, default=12, help="in each round; default: 12")
    parser.add_argument("--rounds", type=int, default=5)
    return run([speed, perplexity], parser, argv)


if __name__ == "__main__":
    sys.exit(main())
