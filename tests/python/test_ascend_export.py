"""fourstroke export: the project that it writes builds and runs, on the model, and it overwrites only its own files."""

import json
import re
import subprocess

import mock_cann
import numpy as np
import pytest
from fourstroke._tools.check import check
from fourstroke._tools.cli import main
from fourstroke._tools.export import chinese

SMALL = "--heads 4 --kv-heads 2 --q-len 40 --kv-len 200 --head-dim 64"
needs_the_model = pytest.mark.skipif(not mock_cann.AVAILABLE, reason="needs CMake and the model's library")


def export(folder, flags=SMALL, target="910b4"):
    return main(["export", "--target", target, "-o", str(folder), *flags.split()])


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@needs_the_model
def test_one_command_builds_checks_and_times(tmp_path):
    project = tmp_path / "my operator"
    flags = "--heads 16 --kv-heads 1 --q-len 1 --batch 24 --kv-len 130 --v-in-k --rope-dim 32 --page-size 64 --sinks"
    assert export(project, f"{flags} --set kv_splits=2", "910b2") == 0
    # This part has fewer cores than the target.
    environment = mock_cann.install(tmp_path / "cann", "ascend-910b4")

    def run():
        return subprocess.run([project / "run.sh"], env=environment, capture_output=True, text=True)

    report = run()
    assert report.returncode == 0, report.stdout
    for line in (
        "baseline:  right",
        "Ascend910B4 with 20 cube cores",
        "2 splits, 20 cores",
        "values:    right on 384 rows",
    ):
        assert line in report.stdout
    assert re.search(r"time: +simulated [\d.]+ us .* estimated [\d.]+ us", report.stdout)
    assert (project / "build/report.md").read_text() == report.stdout
    assert "-O3" in (project / "build/CMakeFiles/attention.dir/flags.make").read_text()

    (np.fromfile(project / "data/expected_out.bin") * 1.01).tofile(project / "data/expected_out.bin")
    report = run()
    assert report.returncode == 1 and "values:    WRONG" in report.stdout


def test_without_cann_the_command_says_so(tmp_path, monkeypatch):
    export(tmp_path)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    report = subprocess.run([tmp_path / "run.sh"], capture_output=True, text=True)
    assert report.returncode == 1 and "configure FAILED" in report.stdout


@needs_the_model
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("950pr", "--quantize mxfp8 --out-format mxfp8 --causal --window 90 --keep-first 3 --layout thd --kv-len 192"),
        (
            "950dt",
            "--quantize int8 --out-format int8 --dtype float16 --block-mask 0.6 --block-size 16 --softcap 3 "
            "--layout bhsd --set balance=dynamic --set cores_used=2",
        ),
    ],
)
def test_the_project_passes_fourstroke_check(tmp_path, monkeypatch, capfd, target, flags):
    assert export(tmp_path, f"{SMALL} {flags}", target) == 0
    monkeypatch.chdir(tmp_path)
    command = (tmp_path / "README.md").read_text().split("    fourstroke ")[-1].replace("TARGET", target)
    assert main(command.split()) == 0
    assert "values:    right on 160 rows" in capfd.readouterr().out
    if target == "950pr":
        baseline = check(["baseline.asc"], "ascend-950pr")
        assert (baseline["hazards"], baseline["exit_code"]) == ([], 0)


def test_a_large_problem_has_results_for_spread_rows(tmp_path):
    assert export(tmp_path, "--heads 8 --kv-heads 2 --q-len 4096 --head-dim 64 --causal") == 0
    _, heads, tokens = np.fromfile(tmp_path / "data/expected_rows.bin", np.int64).reshape(-1, 3).T
    assert len(heads) < 8 * 4096 / 2 and len(set(heads)) == 8 and len(set(tokens % 64)) == 64 and tokens.max() > 4080


def test_an_export_is_repeatable_and_replaces_only_its_own_files(tmp_path):
    export(tmp_path / "a", f"{SMALL} --sinks")
    (tmp_path / "a/notes.txt").write_text("mine")
    assert export(tmp_path / "a") == export(tmp_path / "new/b") == 0
    assert (tmp_path / "a/notes.txt").read_text() == "mine"
    (tmp_path / "a/notes.txt").unlink()
    assert files_of(tmp_path / "a") == files_of(tmp_path / "new/b")
    assert json.loads((tmp_path / "a/export.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("exported", "name", "flags", "cause"),
    [
        (False, "notes.txt", "", "has no readable export.json"),
        (False, "export.json", "", "has no readable export.json"),
        (True, "src/ascend/kernel/softmax.h", "", "softmax.h has been changed"),
        (True, "data/sinks.bin", "--sinks", "sinks.bin is not from the earlier export"),
        (True, "notes.txt", "--dtype float32", "float16"),
        (True, "notes.txt", "--q-len 0", "no queries"),
        (True, "notes.txt", "--batch 100000", "too large"),
    ],
)
def test_a_refused_export_changes_nothing(tmp_path, capsys, exported, name, flags, cause):
    if exported:
        export(tmp_path)
    (tmp_path / name).write_text("[]")
    before = files_of(tmp_path), set(tmp_path.iterdir())
    assert export(tmp_path, f"{SMALL} {flags}") == 2
    assert cause in capsys.readouterr().err
    assert (files_of(tmp_path), set(tmp_path.iterdir())) == before


def test_a_design_that_fails_is_exported_with_exit_code_1(tmp_path):
    assert export(tmp_path, f"{SMALL} --set p_slots=1 --set block_kv=64") == 1
    assert "**FAILED**" in (tmp_path / "DESIGN.md").read_text()


def test_the_design_follows_the_methods_template_in_either_language(tmp_path):
    for language, title, shown in (
        ("en", "Optimization strategy", "shown by simulation"),
        ("zh", "优化策略", "已由仿真证实"),
    ):
        export(tmp_path / language, f"{SMALL} --language {language}")
        design = (tmp_path / language / "DESIGN.md").read_text(encoding="utf-8")
        assert design.partition(f"\n## {title}\n")[2].count("\n### ") == 6 and shown in design


@pytest.mark.parametrize("target", ["910b4", "950pr"])
@pytest.mark.parametrize(
    "flags",
    [
        "--causal --q-len 8192",
        "--q-len 1 --kv-len 32768",
        "--q-len 1 --kv-heads 1 --heads 128 --head-dim 512 --rope-dim 64 --v-in-k --page-size 128 --set o_acc=gm",
        "--quantize int8 --window 100 --keep-first 4 --out-format int8",
        "--quantize antiquant --chunk 128 --softcap 30 --layout thd --set stages=3",
        "--quantize mxfp8 --target 950dt --block-mask 0.3 --softcap 100 --set balance=dynamic",
        "--heads 4 --set vector_cores=1 --set softmax=api --set block_q=16 --set p_slots=1",
        "--set heads_per_task=1 --set handoff=gm --set stages=1",
        "--q-len 4 --kv-len 64 --heads 2 --kv-heads 1",
    ],
)
def test_no_sentence_of_a_report_stays_english_and_no_figure_is_lost(capsys, target, flags):
    main(["plan", "--target", target, *flags.split()])
    english = capsys.readouterr().out
    translated = chinese.translate(english)
    assert not re.findall(r".*(?<![\w-])(?!prepare|combine)[a-z]{2,} [a-z]{2,}.*", translated)
    for before, after in zip(english.splitlines(), translated.splitlines(), strict=True):
        assert set(re.findall(r"\d+", before)) <= set(re.findall(r"\d+", after)), after
