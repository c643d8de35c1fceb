"""The Python examples and scripts, on a tiny Llama with random weights."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")


def example(name, place="examples"):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / place / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=192,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.2,  # large enough for attention to decide which token comes next
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    """The model as if downloaded, with one token for each byte."""
    path = tmp_path_factory.mktemp("llama")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(path)
    llama.save_pretrained(path)
    return str(path)


def test_the_capture_holds_what_the_untouched_model_computes(llama, folder):
    text = "Each tile of keys takes four strokes."
    seen = []
    hook = llama.model.layers[2].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad(), hook:
        llama(transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids)

    layers = example("real_model").capture(folder, text)
    assert len(layers) == 3
    assert (layers[2].q.shape, layers[2].k.shape) == ((1, len(text), 6, 32), (1, len(text), 2, 32))
    torch.testing.assert_close(layers[2].out.flatten(2), seen[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_command_matches_the_model(dtype, folder, capfd):
    assert example("real_model").main(["--model", folder, "--tokens", "200", "--dtype", dtype]) == 0
    assert f"q [1, 200, 6, 32] {dtype}" in capfd.readouterr().out


def test_a_mismatch_with_the_model_fails(folder, monkeypatch):
    real_model = example("real_model")
    monkeypatch.setattr(real_model, "run_command", lambda layer, _: layer.out * 1.001)
    assert real_model.main(["--model", folder, "--tokens", "20"]) == 1


@pytest.mark.parametrize(("pages", "batch", "chunk"), [(64, 3, 7), (5, 8, 100)])
def test_continuous_batching_gives_the_tokens_of_greedy_generation(pages, batch, chunk, llama):
    batching = example("continuous_batching")
    seeded = torch.Generator().manual_seed(1)
    prompts = [torch.randint(256, (1, length), generator=seeded) for length in (40, 1, 17, 5, 33, 16)]
    lengths = (12, 20, 3, 9, 1, 18)

    def greedy(prompt, length, stop):
        options = {"do_sample": False, "max_new_tokens": length, "eos_token_id": stop, "pad_token_id": 0}
        return llama.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].tolist()

    stop = greedy(prompts[0], 5, None)[-1]  # so that one answer ends early
    requests = [batching.Request(prompt[0].tolist(), length) for prompt, length in zip(prompts, lengths, strict=True)]
    engine = batching.Engine(llama, pages, batch, chunk)
    finished = list(engine.generate(requests, stop))

    assert [request.answer for request in requests] == [greedy(*r, stop) for r in zip(prompts, lengths, strict=True)]
    assert finished != requests, "some request should have overtaken another"
    assert {cache.free_pages for cache in engine.caches} == {pages}


def test_continuous_batching_answers_every_prompt(folder, capsys):
    example("continuous_batching").main(["--model", folder, "--max-new-tokens", "3", "one", "two"])
    assert {"> one", "> two"} <= set(capsys.readouterr().out.splitlines())


def test_the_table_of_formats(folder, monkeypatch, capsys):
    formats = example("formats", "bench")
    small = {name: dataclasses.replace(formats.SHAPES[name], q_len=16, kv_len=64) for name in formats.TIMED}
    monkeypatch.setattr(formats, "SHAPES", small)
    monkeypatch.setattr(formats, "SCHEMES", [scheme for scheme in formats.SCHEMES if scheme.format.startswith("q")])
    formats.main(["--model", folder, "--tokens", "64", "--rounds", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:5]]
    assert [row[:2] for row in rows] == [["bfloat16", "4096"], ["`q8_0`", "2176"], ["`q4_0`", "1152"]]
    errors = [float(row[-2].rstrip("%")) for row in rows]
    assert 0 < errors[0] < errors[1] < errors[2]
