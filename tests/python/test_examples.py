"""The Python examples, on a tiny Llama with random weights."""

import importlib.util
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")


def example(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=96,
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
    assert (layers[2].q.shape, layers[2].k.shape) == ((1, len(text), 6, 16), (1, len(text), 2, 16))
    torch.testing.assert_close(layers[2].out.flatten(2), seen[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_command_matches_the_model(dtype, folder, capfd):
    assert example("real_model").main(["--model", folder, "--tokens", "200", "--dtype", dtype]) == 0
    assert f"q [1, 200, 6, 16] {dtype}" in capfd.readouterr().out


def test_a_mismatch_with_the_model_fails(folder, monkeypatch):
    real_model = example("real_model")
    monkeypatch.setattr(real_model, "run_command", lambda layer, _: layer.out * 1.001)
    assert real_model.main(["--model", folder, "--tokens", "20"]) == 1
