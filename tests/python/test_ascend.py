"""The Ascend model as a backend, and the commands plan and simulate for Ascend targets."""

import json

import fourstroke as fs
import ml_dtypes
import numpy as np
import pytest
from fourstroke import ascend
from fourstroke._tools.cli import main

CHIPS = ["910b2", "950pr", "950dt"]
SMALL = ["--heads", "4", "--kv-heads", "2", "--q-len", "40", "--kv-len", "300", "--head-dim", "32"]


def normal(shape, dtype, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def command(capsys, *arguments):
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("chip", CHIPS)
def test_backend_matches_the_reference_on_strided_arrays(chip, dtype):
    q = normal((2, 6, 33, 80), dtype, 0)[..., ::2]
    k = normal((2, 150, 2, 40), dtype, 1).transpose(0, 2, 1, 3)
    v = normal((2, 2, 150, 24), dtype, 2)[:, :, ::-1]
    k[1, :, 20:] = v[1, :, 20:] = np.nan
    options = {"layout": "BNSD", "causal": True, "kv_lens": np.array([150, 20]), "return_lse": True}
    out, lse = fs.attention(q, k, v, backend=f"ascend-model:{chip}", **options)
    exact, exact_lse = fs.attention(*(x.astype(np.float32) for x in (q, k, v)), backend="reference", **options)
    assert out.dtype == dtype
    rounding = np.linalg.norm(exact.astype(dtype).astype(np.float32) - exact)
    assert np.linalg.norm(out.astype(np.float32) - exact) <= 2 * rounding
    np.testing.assert_allclose(lse, exact_lse, atol=1e-5)
    assert np.all(lse[1, :, :13] == -np.inf)


@pytest.mark.parametrize("chip", CHIPS)
def test_many_tasks_a_core_without_an_lse_and_under_a_float64_mask(chip):
    q, k = normal((120, 1, 2, 16), np.float16, 0), normal((120, 9, 2, 16), np.float16, 1)
    mask = np.where(np.arange(9) % 3, 0.5, np.finfo(np.float64).min)
    out, exact = (fs.attention(q, k, k, mask=mask, backend=name) for name in (f"ascend-model:{chip}", "reference"))
    np.testing.assert_allclose(out, exact, atol=4e-3)


def test_a_hidden_key_loses_to_any_visible_score():
    q = np.full((1, 2, 1, 1), 200, np.float16)
    k = np.array([-150, 150], np.float16).reshape(1, 2, 1, 1)
    v = np.array([2, 9], np.float16).reshape(1, 2, 1, 1)
    assert fs.attention(q, k, v, causal=True, backend="ascend-model:950pr").ravel().tolist() == [2, 9]


@pytest.mark.parametrize("chip", ["910b2", "950pr"])
def test_a_nan_reaches_the_rows_that_see_it_and_no_others(chip):
    q, k, v = (normal((1, 70, 2, 16), np.float16, seed) for seed in range(3))
    k[0, 50, 0, 3] = np.nan
    out = fs.attention(q, k, v, causal=True, backend=f"ascend-model:{chip}")
    assert np.isnan(out[0, 50:, 0]).all()
    assert np.isfinite(out[0, :50]).all() and np.isfinite(out[0, :, 1]).all()


@pytest.mark.parametrize(
    "option",
    [
        {"dropout_p": 0.5},
        {"alibi_slopes": np.zeros(2, np.float32)},
        {"indices": np.zeros((1, 4, 1), np.int32)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_the_kernel_lacks_is_refused_by_name(option):
    x = normal((1, 4, 2, 16), np.float16, 0)
    with pytest.raises(ValueError, match=next(iter(option))):
        fs.attention(x, x, x, backend="ascend-model:950pr", **option)


def test_info_says_where_the_kernel_has_run():
    verified = {backend["name"]: backend["verified"] for backend in fs.info()["backends"]}
    for chip in CHIPS:
        assert "only on a model" in verified[f"ascend-model:{chip}"]


@pytest.mark.parametrize("chip", CHIPS)
def test_plan_reports_the_design(capsys, chip):
    code, report, _ = command(capsys, "plan", "--target", f"ascend-{chip}", "--causal")
    assert code == 0
    for part in (
        "mEff x Bk",
        "AI_HBM",
        "V1 mode",
        "PRELOAD_N",
        "mloop %",
        "flag id",
        "PIPE_ALL",
        "Strategy",
        "cascade",
    ):
        assert part in report
    assert "FAILED" not in report

    plan = json.loads(command(capsys, "plan", "--target", f"ascend-{chip}", "--json", "--set", "stages=3")[1])
    assert plan["stages"] == 3
    assert plan["handoff"] == ("gm" if chip == "910b2" else "chip")
    assert plan["m_eff"] == plan["block_q"] * plan["heads_per_task"]
    assert all(0 < buffer["used"] <= buffer["capacity"] for buffer in plan["buffers"].values())
    wanted = [f"I{n}" for n in range(1, 6)] + [f"O{n}" for n in (*range(1, 8), *range(13, 17))]
    assert {*wanted, *map(str, range(1, 11))} <= {check["id"] for check in plan["checks"] if check["ok"]}


def test_an_infeasible_plan_is_refused_with_the_buffer_and_the_bytes(capsys):
    code, out, error = command(
        capsys, "plan", "--target", "ascend-950pr", "--set", "block_q=256", "--set", "k_base=128"
    )
    assert (code, out) == (2, "")
    assert "would need" in error and "bytes" in error


def test_simulate_passes_a_sound_plan(capsys):
    code, out, _ = command(capsys, "simulate", "--target", "ascend-910b2", *SMALL, "--causal", "--json")
    outcome = json.loads(out)
    assert (code, outcome["hazards"]) == (0, [])
    assert 0 < outcome["error"] <= outcome["tolerance"] < 4e-3
    assert outcome["barriers"] == outcome["planned_barriers"]


def test_the_checklist_claims_a_simulation_only_after_a_whole_one():
    x = normal((1, 100, 2, 32), np.float16, 0)

    def bases(plan):
        return {check["basis"] for check in plan["checks"]}

    settled = {"computed", "by construction"}
    assert bases(fs.plan(x, x, x, target="ascend-950pr").to_dict()) == {*settled, "not yet shown"}
    assert bases(ascend.simulate(x, x, x, values=False)["plan"]) == {*settled, "not yet shown"}
    assert bases(ascend.simulate(x, x, x)["plan"]) == {*settled, "shown by simulation"}
    racing = ascend.simulate(x, x, x, overrides={"p_slots": 1, "block_kv": 64})
    assert not racing["ok"] and bases(racing["plan"]) == {*settled, "not yet shown"}
    assert not next(check for check in racing["plan"]["checks"] if check["id"] == "3")["ok"]


def test_programs_get_what_the_commands_print(capsys):
    q, k = np.empty((1, 40, 4, 32), ml_dtypes.bfloat16), np.empty((1, 300, 2, 32), ml_dtypes.bfloat16)
    problem = {"q": q, "k": k, "v": k.copy(), "target": "ascend-910b4", "overrides": {"stages": 3}, "causal": True}
    flags = ["--target", "910b4", *SMALL, "--causal", "--set", "stages=3", "--json"]
    outcome = ascend.simulate(**problem)
    assert "shown by simulation" in outcome.pop("report")
    assert outcome == json.loads(command(capsys, "simulate", *flags)[1])
    assert ascend.tune(**problem) == json.loads(command(capsys, "plan", "--tune", *flags)[1])["tuning"]


def test_simulate_passes_an_output_of_one_element(capsys):
    for keys in range(1, 30):
        assert command(capsys, "simulate", "--heads", 1, "--q-len", 1, "--kv-len", keys, "--head-dim", 1)[0] == 0


def test_simulate_shows_why_two_slots_are_too_few_for_p(capsys):
    settings = ["--set", "preload=2", "--set", "p_slots=2", "--set", "block_kv=64"]
    code, out, _ = command(capsys, "simulate", *SMALL, *settings)
    assert code == 1
    assert out.startswith("FAILED") and "L1 weights[" in out and "vector_block.h:" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "cpu"], "ascend-950pr"),
        (["--q-len", 131072, "--values"], "too large"),
        (["--dtype", "float32"], "float16"),
    ],
)
def test_simulate_refuses_bad_input(capsys, arguments, cause):
    code, out, error = command(capsys, "simulate", *arguments)
    assert (code, out) == (2, "")
    assert cause in error


LLAMA = {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584, "torch_dtype": "float16"}
DEEPSEEK = {
    "num_attention_heads": 16,
    "head_dim": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
FALCON = {"num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True, "hidden_size": 4544}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, "28 query heads on 4 KV heads, 8 queries, up to 8 keys, widths 128 and 128, float16"),
        (LLAMA | {"head_dim": 256}, "widths 256 and 256"),
        (LLAMA | {"head_dim": None, "num_key_value_heads": None}, "28 query heads on 28 KV heads"),
        ({"text_config": LLAMA, "vision_config": {"num_attention_heads": 16}}, "28 query heads on 4 KV heads"),
        ({"n_head": 12, "n_embd": 768, "dtype": "float32"}, "widths 64 and 64, bfloat16"),
        (DEEPSEEK, "widths 192 and 128"),
        (DEEPSEEK | {"qk_rope_head_dim": 0}, "widths 128 and 128"),
        (FALCON, "71 query heads on 1 KV heads"),
        (LLAMA | {"attention_head_dim": 160, "kv_channels": 80}, "widths 160 and 160"),
        ({"thinker_config": {"text_config": LLAMA}}, "28 query heads on 4 KV heads"),
        ({"text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}, "8 query heads on 4 KV heads"),
        ({"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}, "widths 256 and 256"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sizes_come_from_a_model_config(capsys, tmp_path, config, expected, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    assert expected in command(capsys, "plan", "--target", "ascend-950pr", "--model", tmp_path, "--q-len", 8)[1]


def test_flags_win_over_a_model_config(capsys, tmp_path):
    (tmp_path / "llama.json").write_text(json.dumps(LLAMA))
    arguments = ["--model", tmp_path / "llama.json", "--kv-heads", 7, "--head-dim", 64, "--dtype", "bfloat16"]
    report = command(capsys, "plan", "--target", "ascend-950pr", *arguments)[1]
    assert "28 query heads on 7 KV heads" in report and "widths 64 and 64, bfloat16" in report


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        ('{"num_attention_heads": 4,}', "is not JSON"),
        ("[]", "no JSON object"),
        ('{"hidden_size": 64}', "no num_attention_heads"),
        ('{"num_attention_heads": [3, 6], "hidden_size": 96}', "[3, 6]"),
        ('{"num_attention_heads": 0, "hidden_size": 96}', "positive"),
        ('{"num_attention_heads": 5, "hidden_size": 96}', "not a multiple"),
    ],
)
def test_a_bad_model_config_is_refused_with_the_cause(capsys, tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    code, out, error = command(capsys, "plan", "--model", tmp_path / "config.json")
    assert (code, out) == (2, "")
    assert cause in error and "config.json" in error
