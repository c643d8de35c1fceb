"""MLA, sparse, paged, packed and quantized attention on the Ascend model, and the timing that simulate reports."""

import json

import fourstroke as fs
import numpy as np
import pytest
from fourstroke._tools.cli import main

CHIPS = ["910b2", "950pr"]
SMALL = ["--heads", 4, "--kv-heads", 2, "--q-len", 40, "--kv-len", 300, "--head-dim", 64]


def normal(*shape, seed=0, dtype=np.float16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def error(out, exact):
    return np.linalg.norm(out.astype(np.float64) - exact) / np.linalg.norm(exact)


def exact(q, k, v, **options):
    values = (x.dequantize() if isinstance(x, fs.Quantized) else x.astype(np.float32) for x in (q, k, v))
    return fs.attention(*values, backend="reference", **options)


def expect_rounding_only(chip, q, k, v, **options):
    expected = exact(q, k, v, **options)
    out = fs.attention(q, k, v, backend=f"ascend-model:{chip}", **options)
    assert error(out, expected) <= 2 * error(expected.astype(out.dtype), expected)


def quantized(format, q, k, v):
    return [fs.quantize(x, format, role=role) for x, role in zip((q, k, v), "qkv", strict=True)]


def command(capsys, *arguments):
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


@pytest.mark.parametrize("chip", CHIPS)
def test_mla_over_a_paged_latent(chip):
    q, pool = normal(2, 1, 16, 576), normal(8, 48, 1, 576, seed=1)
    table = np.array([[5, 0, 7, 2], [1, 6, -1, -1]], np.int32)
    options = {"block_table": table, "kv_lens": np.array([190, 49]), "scale": 192**-0.5}
    expect_rounding_only(chip, q, pool, pool[..., :512], **options)
    checks = fs.plan(q, pool, pool[..., :512], target=f"ascend-{chip}", **options).to_dict()["checks"]
    assert {f"M{n}" for n in range(1, 7)} <= {check["id"] for check in checks if check["ok"]}


@pytest.mark.parametrize("chip", CHIPS)
def test_packed_sequences_under_a_window(chip):
    q, k, v = normal(45, 4, 32), normal(400, 2, 32, seed=1), normal(400, 2, 32, seed=2)
    offsets = {"cu_seqlens_q": np.array([2, 3, 3, 43]), "cu_seqlens_k": np.array([0, 150, 151, 400])}
    expect_rounding_only(chip, q, k, v, layout="thd", causal=True, window=(30, 0), keep_first=3, **offsets)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("granularity", ["tensor", "head", "token"])
def test_antiquant_adds_no_error_to_that_of_its_inputs(chip, granularity):
    q, k, v = normal(2, 3, 8, 72), normal(2, 200, 2, 72, seed=1), normal(2, 200, 2, 72, seed=2) / 256
    k, v = (fs.quantize(x, "int8", role=role, granularity=granularity) for x, role in ((k, "k"), (v, "v")))
    expect_rounding_only(chip, q, k, v, block_mask=np.array([True, False, True, True]), block_size=(4, 50))


@pytest.mark.parametrize("chip", CHIPS)
def test_int8_throughout_follows_scales_that_differ_from_key_to_key(chip):
    q, k, v = (normal(1, 150, 2, 64, seed=seed, dtype=np.float32) for seed in range(3))
    operands = quantized("int8", q * 0.1, k * 10, v * np.exp(normal(1, 150, 2, 1, seed=3)))
    out = fs.attention(*operands, causal=True, backend=f"ascend-model:{chip}")
    assert out.dtype == np.float32
    assert error(out, exact(*operands, causal=True)) < 2**-9


@pytest.mark.parametrize("chip", CHIPS)
def test_int8_keeps_the_small_weights_beside_a_sink(chip):
    """As in real models, the first key draws nearly all the weight and has almost no value."""
    q, k, v = (normal(1, 400, 1, 64, seed=seed, dtype=np.float32) for seed in range(3))
    q[..., 0], k[..., 0], k[:, 0, :, 0] = 4, 0, 14
    v[:, 0] = 0.01 * v[:, 0]
    v[:, 0, :, 0] = 3
    operands = quantized("int8", q[:, -16:], k, v)
    out, expected = fs.attention(*operands, backend=f"ascend-model:{chip}"), exact(*operands)
    assert error(out[..., 1:], expected[..., 1:]) < 0.013


@pytest.mark.parametrize("backend", ["reference", "ascend-model:910b4", "ascend-model:950pr"])
def test_rope_tensors_are_more_columns_of_q_and_k(backend):
    q, k, v = normal(2, 4, 5, 72), normal(2, 2, 150, 72, seed=1), normal(2, 2, 150, 40, seed=2)
    options = {"layout": "bhsd", "causal": True}
    out = fs.attention(q[..., :50], k[..., :50], v, q_rope=q[..., 50:], k_rope=k[..., 50:], backend=backend, **options)
    expected = exact(q, k, v, **options)
    assert error(out, expected) <= 2 * error(expected.astype(out.dtype), expected)


def test_rope_tensors_are_never_ignored():
    x = normal(1, 4, 2, 16)
    for options, cause in [
        ({"q_rope": x, "k_rope": x}, "q_rope"),
        ({"q_rope": x, "backend": "reference"}, "both or neither"),
        ({"q_rope": x, "k_rope": x[:, :3], "backend": "reference"}, "k_rope has shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fs.attention(x, x, x, **options)


def test_mxfp8_agrees_with_the_cpu():
    q, k, v = (normal(1, 64, 2, 128, seed=seed, dtype=np.float32) for seed in range(3))
    # With one tile both subtract the same maximum, and so round the same weights.
    operands = quantized("mxfp8", q, k, v * np.logspace(-3, 3, 128, dtype=np.float32))
    out, on_cpu = fs.attention(*operands, backend="ascend-model:950pr"), fs.attention(*operands)
    assert error(out, on_cpu) < error(out, exact(*operands)) / 10


def test_a_quantized_output_is_the_quantized_result():
    operands = quantized("mxfp8", *(normal(1, 40, 2, 72, seed=seed, dtype=np.float32) for seed in range(3)))
    out = fs.attention(*operands, q_offset=-3, causal=True, out_format="mxfp8", backend="ascend-model:950pr")
    plain = fs.attention(*operands, q_offset=-3, causal=True, backend="ascend-model:950pr")
    expected = fs.quantize(plain, "mxfp8", role="q")
    np.testing.assert_array_equal(out.scales, expected.scales)
    np.testing.assert_array_equal(out.dequantize(), expected.dequantize())


def test_what_a_chip_cannot_run_is_refused_with_the_reason():
    x = normal(1, 48, 1, 32)
    in_mx, (q, k, v) = quantized("mxfp8", x, x, x), quantized("int8", x, x, x)
    for chip, operands, options, cause in [
        ("910b2", in_mx, {}, "no 8-bit floats"),
        ("910b2", (x, x, x), {"out_format": "mxfp8"}, "no 8-bit floats"),
        ("950pr", (x, x, x), {"out_format": "q8_0"}, "writes only mxfp8 and int8"),
        ("950pr", in_mx, {"block_table": np.array([[0]])}, "pages of 48"),
        ("950pr", (x, k, x), {}, "plain, int8 and plain"),
        ("950pr", quantized("q8_0", x, x, x), {}, "q8_0"),
        ("950pr", (x, fs.quantize(x, "int8", role="k", symmetric=False), v), {}, "zero_points"),
        ("950pr", (q, fs.quantize(x, "int8", role="k", granularity="channel"), v), {}, "each channel"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fs.attention(*operands, backend=f"ascend-model:{chip}", **options)


@pytest.mark.parametrize(
    ("flags", "checks"),
    [
        (["--quantize", "mxfp8", "--out-format", "mxfp8", "--page-size", 32, "--window", "90,0"], "QS"),
        (["--quantize", "int8", "--v-in-k", "--layout", "thd"], "QM"),
        (["--quantize", "antiquant", "--block-mask", 0.5, "--block-size", 16, "--layout", "bhsd"], "QS"),
    ],
)
def test_simulate_takes_each_variant_with_its_checklist(capsys, flags, checks):
    code, out, _ = command(capsys, "simulate", *SMALL, *flags, "--json")
    outcome = json.loads(out)
    assert (code, outcome["hazards"]) == (0, [])
    assert 0 < outcome["error"] <= outcome["tolerance"]
    passed = {check["id"] for check in outcome["plan"]["checks"] if check["ok"]}
    assert {f"{letter}{n}" for letter in checks for n in range(1, 6)} <= passed


def test_a_large_problem_runs_without_values(capsys):
    code, out, _ = command(capsys, "simulate", "--heads", 1, "--q-len", 131072, "--causal", "--json")
    outcome = json.loads(out)
    assert (code, outcome["values"], "error" in outcome) == (0, False, False)
    assert outcome["played_tiles"] < outcome["tiles"]
    assert outcome["estimated_us"] > 10181  # The cube's floor.
    for pipe in outcome["pipes"]:
        assert 0 < pipe["utilization"] + sum(pipe["stalls"].values()) <= 1.01


def test_trace_and_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    files = ["--trace", tmp_path / "[b]run.json", "--plot", tmp_path / "run.svg"]
    code, out, _ = command(capsys, "simulate", *SMALL, "--set", "block_kv=64", *files)
    assert code == 0 and "bottleneck:" in out and "not on an NPU" in out
    assert "<svg" in (tmp_path / "run.svg").read_text()
    bars = [event for event in json.loads((tmp_path / "[b]run.json").read_text())["traceEvents"] if event["ph"] == "X"]
    last = [
        max(e["ts"] + e["dur"] for e in bars if (e["name"], e["args"]["tile"]) == (name, 2))
        for name in ("C1", "V1", "C2", "V2")
    ]
    assert last == sorted(last)


@pytest.mark.parametrize(
    "flags",
    [
        ["--plot", "run.txt"],
        ["--trace", "missing/run.json"],
        ["--trace", "run.json", "--set", "block_kv=1"],
        ["--page-size", 0],
    ],
)
def test_a_refused_simulation_writes_nothing(capsys, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert command(capsys, "simulate", *SMALL, *flags)[:2] == (2, "")
    assert not list(tmp_path.iterdir())


def test_plan_exits_with_1_when_a_check_fails(capsys):
    code, report, _ = command(capsys, "plan", "--target", "ascend-950pr", "--set", "p_slots=1")
    assert code == 1 and "FAILED" in report


def test_a_tuned_plan_can_be_set(capsys):
    tuning = json.loads(command(capsys, "plan", "--target", "ascend-950pr", *SMALL, "--tune", "--json")[1])["tuning"]
    best = tuning["best"][0]
    assert best["estimated_us"] <= tuning["default"]["estimated_us"]
    settings = [word for key, value in best["set"].items() for word in ("--set", f"{key}={value}")]
    outcome = json.loads(command(capsys, "simulate", *SMALL, *settings, "--no-values", "--json")[1])
    assert outcome["estimated_us"] == best["estimated_us"]


@pytest.mark.parametrize("flags", [["--kv-len", 0], ["--causal", "--q-offset", -40], ["--block-mask", 0]])
def test_a_problem_without_a_visible_key_has_an_estimate(capsys, flags):
    code, out, _ = command(capsys, "simulate", *SMALL, *flags)
    assert code == 0 and "closed form" in out
