"""Flags as people type them, a model's own attention from its config, and what a signal leaves behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fourstroke as fs
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from fourstroke._tools.bench.trial import Setting
from fourstroke._tools.cli import main, model_config, own_cases, spellings
from fourstroke._tools.workload import Shape

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "num_hidden_layers": 12}
MISTRAL = LLAMA | {"model_type": "mistral", "sliding_window": 4096, "architectures": ["MistralForCausalLM"]}
DEEPSEEK = {"num_attention_heads": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK |= {"v_head_dim": 128}
GEMMA_4 = LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
BLOCKS = [{"attention": {"no_op": True}}, {"attention": {"n_heads_in_group": 8}}]
NEMOTRON = {"num_attention_heads": 64, "num_key_value_heads": None, "hidden_size": 8192, "block_configs": BLOCKS}
WINDOWED = LLAMA | {"sliding_window": 512}
MODERN_BERT = LLAMA | {"local_attention": 128, "global_attn_every_n_layers": 3}


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder whose config.json holds `config`."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, config=None):
        Path("config.json").write_text(json.dumps(config))
        return main(arguments.split()), *capsys.readouterr()

    return run


@pytest.fixture
def problem(command, monkeypatch):
    """What `plan` hands to the planner."""

    def planned(flags, config=None):
        calls, plan = [], fs.plan
        with monkeypatch.context() as patch:
            patch.setattr(fs, "plan", lambda *x, **options: calls.append((x, options)) or plan(*x, **options))
            assert command(f"plan {flags}", config)[0] == 0
        ((operands, options),) = calls
        return [(x.shape, str(x.dtype), getattr(x, "format", None)) for x in operands], options

    return planned


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--dtype bf16", "--dtype bfloat16"),
        ("--dtype FP16", "--dtype float16"),
        ("--dtype torch.float32", "--dtype float32"),
        ("--q-len 8k", "--q-len 8192"),
        ("--q_len 1.5K --kv_len 1M", "--q-len 1536 --kv-len 1048576"),
        ("--q-len 1 --context 32,768", "--q-len 1 --kv-len 32768"),
        ("--seq-len 4k", "--q-len 4096 --kv-len 4096"),
        ("--seqlen 4_000 --q-len 1", "--q-len 1 --kv-len 4000"),
        ("--batch-size 2 --num-heads 8 --num_key_value_heads 2", "--batch 2 --heads 8 --kv-heads 2"),
        ("--window 512", "--window 511,0"),
        ("--sliding-window 1k", "--window 1023,0"),
        ("--window (7,-1)", "--window 7,"),
        ("--target H100", "--target h100"),
        ("--layout BHSD", "--layout BNSD"),
        ("--quantize FP8", "--quantize fp8_e4m3"),
    ],
)
def test_spellings(typed, meant, problem):
    assert problem(typed) == problem(meant) != problem("--dtype float16 --heads 1")


def test_names_of_ascend_chips():
    assert set(map(spellings.target, ["910B2", "Ascend910B2", "ascend_910b2", "ascend-910b2"])) == {"ascend-910b2"}
    assert spellings.target("ascend-model:910b2") == "ascend-model:910b2"


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "fp8_e4m3"])
@pytest.mark.parametrize("v_in_k", [False, True])
def test_a_quantized_plan_is_that_of_real_codes(format, v_in_k, command):
    q, k = np.zeros((1, 1, 4, 96), np.float32), np.zeros((1, 900, 2, 96), np.float32)
    keys, values = fs.quantize(k, format, role="k"), fs.quantize(k[..., :64], format, role="v")
    if v_in_k:
        codes = keys.data[..., : values.data.shape[-1]]
        values = fs.Quantized(codes, keys.scales, format=format, role="v")
    flags = "--heads 4 --kv-heads 2 --q-len 1 --kv-len 900 --head-dim 96 --v-head-dim 64 --dtype f32"
    report = command(f"plan {flags} --quantize {format} {'--v-in-k' * v_in_k}")[1]
    assert report.rstrip() == fs.plan(q, keys, values).report().rstrip()


@pytest.mark.parametrize(
    ("config", "flags", "meant"),
    [
        (MISTRAL, "", "--window 4095,0"),
        (MISTRAL, "--window 64", "--window 63,0"),
        (MISTRAL, "--window none", "--window ,"),
        (MISTRAL | {"sliding_window": None}, "", ""),
        ({"text_config": {"model_type": "mistral"}}, "", "--window 4095,0"),
        (WINDOWED | {"use_sliding_window": False}, "", ""),
        (WINDOWED | {"use_sliding_window": True, "max_window_layers": 4}, "--layer 3", ""),
        (WINDOWED | {"use_sliding_window": True, "max_window_layers": 4}, "--layer 4", "--window 512"),
        (WINDOWED | {"sliding_window_pattern": 6}, "--layer 4", "--window 512"),
        (WINDOWED | {"sliding_window_pattern": 6}, "--layer 5", ""),
        (WINDOWED | {"use_bidirectional_attention": True}, "", "--window 256,256"),
        (MODERN_BERT, "", ""),
        (MODERN_BERT, "--layer 1", "--window 64,64"),
        (LLAMA | {"attention_layers": ["global", "local"], "window_size": 256}, "--layer 1", "--window 256"),
        (LLAMA | {"attention_chunk_size": 1024}, "", "--chunk 1024"),
        (GEMMA_4 | {"global_head_dim": 512}, "", "--window 512"),
        (GEMMA_4 | {"global_head_dim": 512}, "--layer 1", "--head-dim 512"),
        (GEMMA_4 | {"per_layer_config": {"01": {"num_key_value_heads": 2}}}, "--layer 1", "--kv-heads 2"),
        (GEMMA_4 | {"swa_num_key_value_heads": 16}, "", "--kv-heads 16 --window 512"),
        (NEMOTRON, "", "--heads 64 --kv-heads 8"),
        (LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": [2, 4]}, "--layer 1", "--kv-heads 4"),
        (DEEPSEEK, "--q-len 1 --kv-len 32k", "--heads 128 --kv-heads 1 --head-dim 576 --v-head-dim 512 --v-in-k"),
        (DEEPSEEK, "--q-len 1k --kv-len 32k", "--heads 128 --head-dim 192 --v-head-dim 128"),
        (DEEPSEEK, "--q-len 1 --mla expanded", "--heads 128 --head-dim 192 --v-head-dim 128"),
    ],
)
def test_a_model_has_its_own_attention(config, flags, meant, problem):
    lengths = flags.partition(" --mla")[0] if "-len" in flags else ""
    assert problem(f"--model . {flags}", config) == problem(f"{meant} {lengths}")


def test_a_plan_says_what_it_took_from_the_model_and_what_not(command):
    config = GEMMA_4 | {"architectures": ["GemmaForCausalLM"], "attn_logit_softcapping": 50.0}
    report = command("plan --model config.json", config)[1]
    assert "layer 0 of the model has 32/8 heads of width 128, window 511,0\n- --layer 1: 32/8" in report
    assert "also has --causal --softcap 50.0" in report
    _, out, notes = command("plan --model config.json --json --causal --softcap 50", config)
    assert json.loads(out)["version"] == 1 and "window 511,0" in notes and "also has" not in notes
    assert "37.75 MB of K and V" in command("plan --model . --q-len 1 --kv-len 32k", DEEPSEEK)[1]


@pytest.mark.parametrize("name", ["org/model-1.5B", "https://huggingface.co/org/model-1.5B"])
def test_a_name_on_the_hub(name, problem, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *file: {("org/model-1.5B", "config.json"): "config.json"}[file])
    assert problem(f"--model {name}", MISTRAL) == problem("--window 4k")


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--q-len 1.3k", None, "such as 8192 or 8k"),
        ("--q-len 2048M", None, "2^31"),
        ("--window 0", None, "LEFT,RIGHT"),
        ("--dtype fp64", None, "bfloat16"),
        ("--layer 1", None, "--layer needs --model"),
        ("--model absent.json", None, "cannot read absent.json"),
        ("--model ./absent", None, "cannot read absent"),
        ("--model org/model", None, "there is no file org/model; for a name on Hugging Face: pip install"),
        ("--model . --layer 0", NEMOTRON, "the layers with attention are 1"),
        ("--model . --mla absorbed", LLAMA, "kv_lora_rank"),
        ("--model .", LLAMA | {"layer_types": ["linear_attention"]}, "none of its layers"),
        ("--model .", LLAMA | {"num_hidden_layers": 10**9}, "at most 4096"),
        ("--model .", WINDOWED | {"use_sliding_window": "false"}, "expected true or false"),
        ("--model .", NEMOTRON | {"num_attention_heads": 20}, "n_heads_in_group"),
    ],
)
def test_refusals(flags, config, cause, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    code, out, error = command(f"plan {flags}", config)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert cause in error


KEYS = st.sampled_from(
    sorted({*MISTRAL, *DEEPSEEK, *GEMMA_4, *NEMOTRON, *MODERN_BERT, "per_layer_config", "attention"})
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["0", "sliding_attention"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | st.just("0"), inner, max_size=2),
)


@hypothesis.settings(derandomize=True, deadline=None, database=None)
@hypothesis.given(st.sampled_from([MISTRAL, DEEPSEEK, GEMMA_4, NEMOTRON]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_a_spoiled_config_is_read_or_refused(config, changes):
    try:
        layers = model_config._model(config | changes).kinds()
    except ValueError:
        return
    assert all(type(size) is int and size > 0 for x in layers for size in (x.heads, x.kv_heads, x.head_dim))


@pytest.mark.parametrize("name", ["cohere2", "gemma2", "gemma3_text", "mistral", "qwen2"])
def test_layers_without_layer_types_are_those_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    extra = {"use_sliding_window": True, "max_window_layers": 3} if name == "qwen2" else {}
    config = transformers.AutoConfig.for_model(name, **extra)
    document = config.to_dict()
    kinds = document.pop("layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    expected = [(config.sliding_window - 1, 0) if kind == "sliding_attention" else None for kind in kinds]
    assert [layer.window for layer in model_config._model(document).layers.values()] == expected


@pytest.mark.parametrize(
    ("number", "during"), [(signal.SIGTERM, "write"), (signal.SIGHUP, "write"), (signal.SIGKILL, "work")]
)
def test_a_signal_leaves_no_file(number, during, tmp_path):
    script = f"""
import signal, sys, fourstroke
from fourstroke._tools.cli import main, tensor_files
def stop(path, *_, **__):
    if {during == "write"}:
        path.write_bytes(b"half")
    signal.raise_signal({number.value})
signal.signal(signal.SIGHUP, signal.SIG_DFL)
{"tensor_files.write" if during == "write" else "fourstroke.attention"} = stop
main(["run", "--heads", "1", "--q-len", "4", "-o", sys.argv[1]])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "out.npz"], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + number if during == "write" else -number, b"")
    assert os.listdir(tmp_path) == []


def test_the_picture_of_a_simulation_says_what_it_leaves_out(command):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        out = command("simulate --heads 2 --q-len 256 --no-values --json --plot p.svg")[1]
    assert (
        f"of the estimated {json.loads(out)['estimated_us']:.1f} us; not shown: the launch" in Path("p.svg").read_text()
    )


def test_bench_times_the_layers_of_a_model_at_given_lengths(command):
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64, "sliding_window": 32}
    config |= {"layer_types": ["sliding_attention", "full_attention"], "architectures": ["OwnForCausalLM"]}
    code, out, err = command("bench --model . --seq-len 0.125k --dtype fp16 --peers none --rounds 1 --json", config)
    results = {result["case"]: result for result in json.loads(out)["results"]}
    assert (code, {result["dtype"] for result in results.values()}) == (0, {"float16"})
    assert list(results) == [f"{phase} 128, layer {layer}" for layer in (0, 1) for phase in ("prefill", "decode")]
    assert results["decode 128, layer 1"]["flops"] == 4 * results["decode 128, layer 0"]["flops"] == 4 * 4 * 128 * 16
    assert "layer 0 of the model has 4/2 heads of width 16, window 31,0" in err


@pytest.mark.parametrize("options", [{}, {"chunk": 32}])
def test_bench_holds_a_cache_that_is_too_large_to_rotate_to_the_memory_s_limit(options, monkeypatch):
    monkeypatch.setattr(own_cases, "LARGEST_TAKE", 0)
    for queries, cold in ((1, True), (64, False)):
        trial = own_cases._trial(Shape(1, 2, 2, queries, 64, 8, 8), options, Setting("float32", "bshd"))
        assert trial.cold is cold
