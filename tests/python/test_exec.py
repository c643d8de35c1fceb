"""`fourstroke exec` runs programs that know nothing of Fourstroke. Each gets a process of its own."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

EXEC = [sys.executable, "-m", "fourstroke", "exec"]


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture
def run(tmp_path):
    def run(program, *words):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        return subprocess.run([*EXEC, *(words or ["program.py"])], cwd=tmp_path, capture_output=True, text=True)

    return run


def counts(report):
    """Taken and left, over all processes."""
    lines = re.findall(r"took (\d+) attention calls.*, and left (\d+)", report)
    return tuple(sum(map(int, column)) for column in zip(*lines, strict=True))


@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"]])
def test_a_program_runs_as_under_python(run, tmp_path, form):
    (tmp_path / "neighbour.py").touch()
    program = "import sys, neighbour; print(__name__, sys.argv[1:], 'numpy' in sys.modules); sys.exit(7)"
    result = run(program, *form, "-m", "x", "--help", "--", "y z")
    assert (result.returncode, result.stdout) == (7, "__main__ ['-m', 'x', '--help', '--', 'y z'] False\n")
    assert counts(result.stderr) == (0, 0)


def test_an_error_of_the_program_is_its_own(run):
    result = run("raise ValueError('mine')")
    assert result.returncode == 1
    assert re.match(
        r'Traceback.*\n  File ".*program.py", line 1.*\n.*\nValueError: mine\nfourstroke: took', result.stderr
    )


def test_the_environment_keeps_its_own_start_up_file(run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run("import sitecustomize; assert sitecustomize.mine").returncode == 0


@pytest.mark.parametrize(("words", "cause"), [(["absent.py"], "no file or command absent.py"), (["-m"], "no program")])
def test_bad_input(run, words, cause):
    result = run("", *words)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


@needs("torch")
@pytest.mark.parametrize("first", ["flash_attn", "fourstroke.torch"])
def test_pytorch_and_flash_attn(run, first):
    result = run(f"""
        import {first}, flash_attn, threading, torch
        x, sdpa = torch.ones(1, 2, 3, 8), torch.nn.functional.scaled_dot_product_attention
        assert flash_attn.flash_attn_func(x, x, x).equal(x)
        sdpa(*[x.double()] * 3)
        threading.Timer(0.1, sdpa, [x, x, x]).start()
    """)
    assert (result.returncode, counts(result.stderr)) == (0, (2, 1)), result.stderr
    assert "1 left: torch.float64" in result.stderr


@needs("sentence_transformers")
def test_transformers(run):
    result = run("""
        import torch, transformers as hf
        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=4)
        ids = torch.arange(10)[None]

        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, eos_token_id=None))
        result = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
        assert type(result.cache.layers[0]).__module__.startswith("fourstroke")
        model.double()(ids)
        hf.MPNetModel(hf.MPNetConfig(**sizes))(ids)
        hf.GPTNeoModel(hf.GPTNeoConfig(hidden_size=32, num_layers=2, attention_types=[[["global"], 2]]))(ids)

        from sentence_transformers import SentenceTransformer
        words = "[PAD] [UNK] [CLS] [SEP] a".split()
        hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(".")
        hf.BertModel(hf.BertConfig(**sizes)).save_pretrained(".")
        encoder = SentenceTransformer(".", device="cpu")
        encoder.encode(["a a a", "a"])
        assert encoder.transformers_model.is_unpadded
    """)
    assert result.returncode == 0, result.stderr
    assert counts(result.stderr)[0] == 4
    for reason in ("torch.float64", "MPNetModel, which has attention of its own", "GPTNeoModel, which has"):
        assert f"left: {reason}" in result.stderr


@needs("uvicorn")
def test_the_server_of_transformers_batches_on_our_kernel(tmp_path):
    import tokenizers
    import torch
    import transformers
    from tiny_models import pair

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    model = pair("llama")[1]
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--continuous-batching --cb-num-blocks 32 --cb-max-batch-tokens 16 --host 127.0.0.1 --port {port}"
    command = [*EXEC, "transformers", "serve", str(tmp_path), *flags.split()]
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1")
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt):
        body = {"model": str(tmp_path), "messages": [{"role": "user", "content": prompt}]}
        body = json.dumps(body | {"max_tokens": 6, "temperature": 0}).encode()
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        with direct.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=300) as reply:
            return json.load(reply)["choices"][0]["message"]["content"].split()

    prompts = [" ".join(f"w{2 + n * 7 % 60}" for n in range(length)) for length in (40, 3, 21)]
    log = tmp_path / "log"
    with log.open("w") as file, contextlib.ExitStack() as stack:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | offline | path)
        stack.callback(server.kill)
        deadline = time.monotonic() + 600
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        answers = list(ThreadPoolExecutor().map(ask, prompts))
        server.send_signal(signal.SIGINT)
        server.wait(120)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        assert answer == tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, -6:]).split()
    taken, left = counts(log.read_text())
    assert taken >= 2 * 6 and left == 0


@needs("sentence_transformers")
def test_what_we_leave_works_as_without_us(run):
    result = run("""
        import torch, transformers as hf
        from sentence_transformers import SentenceTransformer
        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=4)

        words = "[PAD] [UNK] [CLS] [SEP] a".split()
        hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(".")
        hf.BertModel(hf.BertConfig(**sizes)).save_pretrained(".")
        encoder, texts = SentenceTransformer(".", device="cpu"), ["a a a", "a"]
        assert abs(encoder.encode(texts) - encoder.double().encode(texts)).max() < 1e-5

        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, eos_token_id=None)).double().eval()
        expected = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=3)[0, 3:].tolist()
        settings = hf.GenerationConfig(max_new_tokens=3, eos_token_id=-1)
        batching = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        (answer,) = model.generate_batch([[3, 4, 5]], settings, batching, warmup=False).values()
        assert answer.generated_tokens == expected

        config = hf.GptOssConfig(**sizes, num_key_value_heads=4, num_local_experts=4, output_attentions=True)
        assert len(hf.GptOssModel(config)(torch.arange(5)[None]).attentions) == 1
        model = hf.GptOssModel(hf.GptOssConfig(**sizes, num_key_value_heads=4, num_local_experts=4))
        model.config.output_attentions = False
        assert model.config._attn_implementation == "fourstroke"
        before = model(torch.arange(5)[None]).last_hidden_state
        model.config.output_attentions = True
        after = model(torch.arange(5)[None])
        torch.testing.assert_close(after.last_hidden_state, before)
        assert after.attentions[0].shape == (1, 4, 5, 5)

        model = hf.CLIPModel(hf.CLIPConfig(text_config=sizes, vision_config=sizes))
        model.config.output_attentions = True
        assert {part.config._attn_implementation for part in (model.text_model, model.vision_model)} == {"eager"}

        class OwnLayer(torch.nn.Module):
            config = hf.LlamaConfig(**sizes)

        x, functions = torch.randn(1, 2, 6, 8), [hf.AttentionInterface()[name] for name in ("fourstroke", "sdpa")]
        ours, default = (attend(OwnLayer(), x, x, x, None, sliding_window=2)[0] for attend in functions)
        torch.testing.assert_close(ours, default)
    """)
    assert result.returncode == 0, result.stderr


@needs("torch")
def test_a_program_may_chain_its_handler_of_sigterm(run):
    result = run("""
        import signal, torch
        before = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: (print("saved"), callable(before) and before(*arguments)))
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (result.returncode, result.stdout, result.stderr.count("took")) == (0, "saved\n", 1)
