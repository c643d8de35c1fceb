"""The commands and the benchmark for CUDA, as far as they go without a GPU. tests/cuda/python runs the calls."""

import json

import fourstroke as fs
import numpy as np
import pytest
from fourstroke._tools.cli import main, on_cuda

CUDA = {entry["name"]: entry for entry in fs.info()["backends"]}["cuda"]
without_a_gpu = pytest.mark.skipif(not CUDA["unavailable"], reason="there is one")


def test_info_marks_every_cuda_backend_as_emulated_only(capsys):
    assert main(["info"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.strip().startswith("cuda")]
    assert [row.split()[0] for row in rows] == ["cuda", "cuda:hopper"]
    assert all("emulated only" in row for row in rows)


@pytest.mark.parametrize(("flags", "kernel"), [([], "prefill"), (["--set", "kernel=hopper"], "hopper")])
def test_an_h100_is_planned_for_anywhere(capsys, flags, kernel):
    shape = "--batch 1 --heads 32 --kv-heads 8 --q-len 8192 --kv-len 8192 --head-dim 128 --dtype bfloat16 --causal"
    assert main(["plan", "--target", "h100", "--json", *shape.split(), *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["kernel"], plan["cores_used"], plan["regime"], plan["tasks"]) == (kernel, 132, "compute", 2048)


@without_a_gpu
def test_selftest_says_why_it_cannot_run(capsys):
    assert main(["selftest", "--device", "cuda"]) == 2
    assert CUDA["unavailable"] in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float64", "int64", "bool"])
def test_selftest_moves_arrays_with_their_values(dtype):
    pytest.importorskip("torch")
    array = np.arange(12).reshape(3, 4).astype(dtype).T
    tensor = on_cuda.upload(array, "cpu")
    assert tensor.double().tolist() == array.astype(np.float64).tolist()
    np.testing.assert_array_equal(on_cuda.download(tensor), array, strict=True)


@pytest.fixture
def gpu():
    pytest.importorskip("torch")
    import gpu

    return gpu


def rows_of(capsys):
    return {
        cells[0]: cells[1:] for line in capsys.readouterr().out.splitlines() if (cells := line.strip("| ").split(" | "))
    }


def test_the_gpu_benchmark_rehearses_on_the_cpu(gpu, capsys):
    assert gpu.main(["--rehearse", "--rounds", "1"]) == 0
    rows = rows_of(capsys)
    assert rows["GQA prefill"][-1].startswith("0.9 x flash")
    assert rows["GQA decode"][-1].startswith("0.88 x ceiling")
    assert {"GQA decode, int8", "GQA decode, one sequence", "GQA prefill, 16 x 1000 packed", "plan.run"} <= {*rows}


def test_each_backend_has_targets_of_its_own(gpu, capsys):
    assert gpu.main(["--rehearse", "--rounds", "1", "--backend", "cuda:hopper"]) == 0
    rows = rows_of(capsys)
    assert rows["GQA prefill"][-1] == "0.95 x cuDNN unmeasured"
    assert "GQA decode" not in rows


@pytest.mark.parametrize("backend", ["cuda", "cuda:hopper"])
def test_each_backend_plans_all_its_cases(gpu, backend):
    calls = [gpu.ours(case, backend) for case in gpu.cases(backend, 64)]
    kernels = {fs.plan(*call.args, **call.keywords).to_dict()["kernel"] for call in calls}
    assert kernels == ({"prefill", "decode", "latent"} if backend == "cuda" else {"hopper"})


def test_a_wrong_result_fails_the_gpu_benchmark(gpu, capsys, monkeypatch):
    monkeypatch.setattr(
        fs, "attention", lambda *arrays, right=fs.attention, **options: 1.02 * right(*arrays, **options)
    )
    assert gpu.main(["--rehearse", "--once"]) == 1
    assert sum(cells[0].startswith("WRONG") for cells in rows_of(capsys).values() if cells) == 5


def test_instructions_are_counted_round_the_main_loop():
    import gpu_instructions

    code = ["HMMA.16816 R0", "HMMA.16816 R0", "@P0 BRA 0x40", "MUFU.RCP R1", "FFMA R2", "@P1 BRA 0x10", "EXIT"]
    kernel = gpu_instructions.Kernel("".join(f"    /*{16 * n:04x}*/  {text} ;\n" for n, text in enumerate(code)))
    assert sorted(kernel.main_loop(None)) == sorted([*code[1:3], *code[4:6]])
    assert sorted(kernel.main_loop("MUFU.RCP")) == sorted(code[1:6])
