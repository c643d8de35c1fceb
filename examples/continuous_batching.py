"""Generates text with continuous batching: a Llama forward pass over a paged fs.KVCache for each layer.

Every step is one packed batch, which mixes chunks of new prompts with the next token of running answers. A request
joins as soon as there is room for it, and gives its pages back as soon as it ends.

    pip install '.[transformers]'
    python examples/continuous_batching.py [--model NAME] [--max-new-tokens N] [PROMPT ...]
"""

import argparse
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import fourstroke as fs
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Why is the sky blue? Answer in two sentences.",
    "Name three fruits.",
    "What does a four-stroke engine do in each stroke?",
    "Say hello in Spanish.",
]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    cached: int = 0  #: How many of its tokens the caches hold.
    sequences: list[int] = field(default_factory=list)  #: Its id in each layer's cache.

    def pending(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]

    def most_pages(self) -> int:
        return math.ceil((len(self.prompt) + self.max_new_tokens) / PAGE_SIZE)


class Engine:
    """Greedy generation with the weights of a transformers LlamaForCausalLM in float32."""

    def __init__(self, model: transformers.LlamaForCausalLM, pages: int = 64, batch: int = 4, chunk: int = 32) -> None:
        """At most `batch` requests run at once, and each feeds at most `chunk` tokens into a step."""
        self.model, self.pages, self.batch, self.chunk = model, pages, batch, chunk
        self.width = model.config.head_dim
        self.caches = [
            fs.KVCache(pages=pages, page_size=PAGE_SIZE, kv_heads=model.config.num_key_value_heads, head_dim=self.width)
            for _ in model.model.layers
        ]
        angles = torch.outer(torch.arange(pages * PAGE_SIZE), model.model.rotary_emb.inv_freq)
        self.rotary = fs.Rotary(angles.cos(), angles.sin())

    def generate(self, requests: list[Request], stop: int | None) -> Iterator[Request]:
        """Yields each request when its answer is complete."""
        if any(request.most_pages() > self.pages for request in requests):
            raise ValueError(f"a prompt and its answer may take at most {self.pages * PAGE_SIZE} tokens")
        waiting, running = deque(requests), []
        while waiting or running:
            while waiting and self._fit([*running, waiting[0]]):
                running.append(waiting.popleft())
                running[-1].sequences = [cache.add_sequence() for cache in self.caches]

            for request, token in list(zip(running, self._step(running), strict=True)):
                if request.pending():  # still in its prompt
                    continue
                request.answer.append(token)
                if token == stop or len(request.answer) >= request.max_new_tokens:
                    running.remove(request)
                    for cache, sequence in zip(self.caches, request.sequences, strict=True):
                        cache.free(sequence)
                    yield request

    def _fit(self, requests: list[Request]) -> bool:
        """Even at their longest, so that none ever has to be put back."""
        return len(requests) <= self.batch and sum(request.most_pages() for request in requests) <= self.pages

    @torch.no_grad()
    def _step(self, requests: list[Request]) -> list[int]:
        """Feeds each request's next chunk, and returns the likeliest token after it."""
        chunks = [request.pending()[: self.chunk] for request in requests]
        starts = [0, *itertools.accumulate(map(len, chunks))]
        decoder = self.model.model
        hidden = decoder.embed_tokens(torch.tensor(list(itertools.chain(*chunks))))
        for index, (layer, cache) in enumerate(zip(decoder.layers, self.caches, strict=True)):
            sequences = [request.sequences[index] for request in requests]
            weights, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (
                projection(normed).unflatten(-1, (-1, self.width))
                for projection in (weights.q_proj, weights.k_proj, weights.v_proj)
            )
            cache.append(sequences, k, v, layout="thd", cu_seqlens=starts, rotary=self.rotary)
            out = cache.attend(sequences, q, layout="thd", cu_seqlens_q=starts, causal=True, rotary=self.rotary)
            hidden = hidden + weights.o_proj(out.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))

        for request, chunk in zip(requests, chunks, strict=True):
            request.cached += len(chunk)
        last = hidden[[end - 1 for end in starts[1:]]]
        return self.model.lm_head(decoder.norm(last)).argmax(-1).tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a Llama chat model: a name on Hugging Face, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if model.config.model_type != "llama":
        parser.error(f"{args.model} is a {model.config.model_type} model; expected a llama")
    prompts = {}
    for prompt in args.prompts:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        prompts[Request(tokens, args.max_new_tokens)] = prompt

    engine = Engine(model, pages=max(64, *(request.most_pages() for request in prompts)))
    start = time.perf_counter()
    for request in engine.generate(list(prompts), stop=tokenizer.eos_token_id):
        print(f"> {prompts[request]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n", flush=True)
    count = sum(len(request.answer) for request in prompts)
    print(f"{count} tokens for {len(prompts)} prompts in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
