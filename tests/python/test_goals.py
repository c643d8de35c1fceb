"""The scripts in bench/ that judge a run, on runs that are made up."""

import json

import goals
import pytest
import sweep
from fourstroke._tools.bench import suite
from fourstroke._tools.bench.report import Footprint, Report, Result
from fourstroke._tools.bench.rounds import Rival, Timing
from fourstroke._tools.workload import Shape
from goals import Goal


def result(case, share=0.7, baseline=None, **speedups):
    """A call of 20 µs."""
    peers = [Rival(name, "", 20e-6 * speedup, speedup, 0) for name, speedup in speedups.items()]
    own = baseline and Rival("baseline", "", 20e-6 * baseline, baseline, 0)
    return Result(case, "bfloat16", "bshd", 1, 1, 0, 1, Timing(1, 20e-6, share, (0, 1), "memory", 1, 1, peers, own))


def wrong(case):
    return Result(case, "bfloat16", "bshd", 1, 1, 2, 1, None)


@pytest.fixture
def saved(tmp_path):
    def save(results, memory=()):
        path = tmp_path / "run.json"
        path.write_text(json.dumps(Report("a CPU", "avx2", 2, {}, results, list(memory)).to_dict()))
        return str(path)

    return save


@pytest.mark.parametrize(
    ("goal", "rivals", "met"),
    [
        (Goal(0.6, 2), {"torch": 2.1}, True),
        (Goal(0.6, 2), {"torch": 1.9}, False),
        (Goal(0.8, 2), {"torch": 2.1}, False),
        (Goal(0.6, 2), {"torch": 2.1, "onnxruntime": 1.1}, True),
        (Goal(0.6, 2), {"torch": 2.1, "onnxruntime": 0.9}, False),
        (Goal(0.6, 2), {"baseline": 2.1}, True),
        (Goal(0.6, 2), {"baseline": 2.1, "openvino": 1.25}, True),
        (Goal(0.6, 2), {"baseline": 2.1, "openvino": 1.15}, False),
        (Goal(0.6, 2), {}, None),
        (Goal(0.8, 2), {}, False),
        (Goal(), {"torch": 2.1}, None),
        (Goal(slack_seconds=5e-6), {"torch": 0.8}, True),
        (Goal(slack_seconds=5e-6), {"torch": 0.7}, False),
    ],
)
def test_verdicts(goal, rivals, met):
    assert goals.is_met(goal, result("case", **rivals).to_dict()["timing"]) is met


def test_every_case_has_a_goal_and_every_goal_a_case():
    names = [(case.name, dtype) for case in suite.CASES for dtype in case.dtypes]
    used = {id(goals.goal_of(*name, traits)) for name in names for traits in ([], ["Intel", "VNNI", "BF16"])}
    assert used == set(map(id, goals.GOALS.values()))


@pytest.mark.parametrize(
    ("case", "peaks", "speedup"),
    [
        ("int8 decode 8k", {"int8_operations_per_second": 3.9}, 1.9),
        ("per-channel int8 decode 8k", {"int8_operations_per_second": 2}, 1.4),
        ("q8_0 decode group 7", {"int8_operations_per_second": 3.9}, 1.6),
        ("q8_0 decode 8k", {}, 1.3),
        ("fast float16 causal 2k", {"bfloat16_flops_per_second": 2}, 0.9),
        ("fast float16 causal 2k", {"bfloat16_flops_per_second": None}, None),
        ("decode 8k", {"bfloat16_flops_per_second": 2}, 2),
    ],
)
def test_a_goal_follows_the_instructions_of_the_cpu(case, peaks, speedup):
    traits = goals.traits_of("a CPU", {"fma_flops_per_second": 1, **peaks})
    assert goals.goal_of(case, "bfloat16", traits).speedup == speedup


def test_a_run_is_judged(saved, capsys):
    fast, slow = result("causal 2k", 0.95, torch=1.3), result("decode 8k", 0.95, torch=1.3)
    small, large = (Footprint(Shape(1, 1, 1, 1, 1, 8, 8), None, size) for size in (15_000_000, 17_000_000))
    assert goals.main([saved([fast], [small])]) == 0
    assert capsys.readouterr().out.count("| yes |") == 2
    for run in (([fast, slow], [small]), ([fast, wrong("packed")], [small]), ([fast], [small, large])):
        assert goals.main([saved(*run)]) == 1
        assert capsys.readouterr().out.count("| NO |") == 1

    assert goals.main([saved([fast, slow]), "--json"]) == 1
    first, second = json.loads(capsys.readouterr().out)["results"]
    assert first["goal"] == {"share": 0.87, "speedup": 1.2, "slack_seconds": None}
    assert (first["goal_met"], second["goal_met"]) == (True, False)


def test_the_sweep_is_summed_up(saved, capsys):
    results = [result(f"sweep {n}", torch=ratio) for n, ratio in enumerate((3, 0.5, 2))]
    assert sweep.main([saved([*results, result("tiny", torch=0.1)])]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:] == ["| bfloat16 | torch | 3 | 2.00 | 0.50 | 1 |", "", "- sweep 1, bfloat16: 0.50 x torch"]
    assert sweep.main([saved([*results, wrong("sweep 3")])]) == 1


@pytest.mark.parametrize("script", [goals, sweep])
@pytest.mark.parametrize("content", [None, "a table", "[]", '{"version": 2}'])
def test_what_is_no_run_is_refused(script, content, tmp_path):
    path = tmp_path / "run.json"
    if content:
        path.write_text(content)
    with pytest.raises(SystemExit) as stop:
        script.main([str(path)])
    assert stop.value.code == 2
