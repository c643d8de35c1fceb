"""Times whole batched jobs in transformers against "sdpa": continuous batching, and an encoder on ragged texts.

    python bench/batches.py [generate] [encode] [--rounds N] [--dtype D] [--layers N] [--batch-tokens N ...]

Each round runs every contender once, and every other round runs backwards. It exits with 1 if the results disagree.
"""

import argparse
import copy
import functools
import sys
from statistics import median

import fourstroke.transformers
import numpy as np
import torch
import transformers
from fourstroke._tools.bench.rounds import interleave, timed
from model_jobs import DECODER, real_tokens, run

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PAGE_SIZE = 256  # the default of transformers


def pieces(name, lengths):
    """Runs of real text with those lengths, in a seeded order. No two overlap, so none can share another's pages."""
    tokens = real_tokens(name)
    lengths = np.random.default_rng(0).permutation(lengths.astype(int))
    assert lengths.sum() <= len(tokens)
    return [tokens[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True)]


def load(kind, name, dtype, layers):
    depth = {"num_hidden_layers": layers} if layers else {}
    return kind.from_pretrained(name, dtype=dtype, attn_implementation="sdpa", **depth).requires_grad_(False)


def race(jobs, rounds):
    """The seconds of each job in each round, and its last result."""
    readings = interleave([functools.partial(timed, job) for job in jobs.values()], rounds)
    seconds, results = {}, {}
    for name, own in zip(jobs, readings, strict=True):
        seconds[name], results[name] = [elapsed for elapsed, _ in own], own[-1][1]
    return seconds, results


def report(title, seconds):
    """Ratios are to the fastest form of "sdpa"."""
    rival = min((times for name, times in seconds.items() if name.startswith("sdpa")), key=median)
    print(f"\n{title}; threads: {torch.get_num_threads()}")
    for name, times in seconds.items():
        ratio = median(theirs / ours for theirs, ours in zip(rival, times, strict=True))
        print(f"  {name:32} {median(times):7.2f} s  {ratio:5.2f}x")


def generate(args):
    dtype = args.dtype or "bfloat16"
    model = load(transformers.AutoModelForCausalLM, DECODER, dtype, args.layers)
    prompts = pieces(DECODER, np.linspace(100, 2000, 16))
    pages = sum(-(-(len(prompt) + args.new_tokens) // PAGE_SIZE) for prompt in prompts)

    def job(implementation, batch_tokens, prompts=prompts, new_tokens=args.new_tokens):
        model.set_attn_implementation(implementation)
        generation = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
        # Left to itself, the cache would take, and fill with zeros, 60% of the machine's memory.
        batching = transformers.ContinuousBatchingConfig(
            num_blocks=pages + 16, max_batch_tokens=batch_tokens, auto_switch_to_flash=False, return_logprobs=True
        )
        results = model.generate_batch(prompts, generation, batching).values()
        assert [len(result.generated_tokens) for result in results] == [new_tokens] * len(prompts)
        return torch.tensor([result.logprobs[0] for result in results])

    for implementation in ("sdpa", "fourstroke"):  # which reads the weights from the disk
        job(implementation, 64, [prompts[0][:8]], 2)
    jobs = {
        f"{implementation}, {tokens} tokens a step": functools.partial(job, implementation, tokens)
        for tokens in args.batch_tokens
        for implementation in ("sdpa", "fourstroke")
    }
    seconds, logprobs = race(jobs, args.rounds or 1)
    layers = model.config.num_hidden_layers
    report(f"generate_batch: {layers} layers, {dtype}, 16 prompts, {args.new_tokens} new tokens each", seconds)
    # Later tokens may differ, once rounding has decided a near tie the other way.
    expected, *others = logprobs.values()
    difference = max((other - expected).abs().mean().item() for other in others)
    print(f"  the first tokens' log-probabilities differ by {difference:.1e} on average")
    return difference < (1e-4 if dtype == "float32" else 0.1)


def encode(args):
    dtype = args.dtype or "float32"
    model = load(transformers.AutoModel, ENCODER, dtype, args.layers)
    padded = copy.deepcopy(model)
    padded.set_attn_implementation("fourstroke")
    models = {
        "sdpa": model,
        "fourstroke": padded,
        "fourstroke, unpad()": fourstroke.transformers.unpad(copy.deepcopy(model)),
    }
    texts = [torch.tensor(text) for text in pieces(ENCODER, np.linspace(8, 256, 96))]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(text) for text in texts])[:, None]

    def job(model, texts=96):
        states = model(input_ids=ids[:texts], attention_mask=mask[:texts].long()).last_hidden_state
        weights = mask[:texts] / mask[:texts].sum(1, keepdim=True)
        return (weights[:, None] @ states.float())[:, 0]

    for each in models.values():
        job(each, 4)
    seconds, vectors = race({name: functools.partial(job, each) for name, each in models.items()}, args.rounds or 3)
    report(f"all-MiniLM-L6-v2: {dtype}, one batch of 96 texts, {1 - mask.float().mean():.0%} of it padding", seconds)
    expected, *others = vectors.values()
    difference = max(((other - expected).norm() / expected.norm()).item() for other in others)
    print(f"  the embeddings differ by {difference:.1e}, relative L2")
    return difference < (1e-5 if dtype == "float32" else 2e-2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, help="default: 1 for generate, 3 for encode")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 to generate, else float32")
    parser.add_argument("--layers", type=int, help="only the first N, for a quick look")
    parser.add_argument("--new-tokens", type=int, default=32, help="for each prompt; default: 32")
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[512], help="most tokens a step; default: 512")
    return run([generate, encode], parser, argv)


if __name__ == "__main__":
    sys.exit(main())
