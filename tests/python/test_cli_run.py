"""fourstroke run: files in, files out, and what it says about them."""

import io
import json
import os
import re
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import fourstroke as fs
import ml_dtypes
import numpy as np
import pytest
from fourstroke._tools.cli import main, tensor_files
from safetensors.numpy import load_file, save_file

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs the modes and links of POSIX")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 9, 4, 16), "k": (2, 21, 2, 16), "v": (2, 21, 2, 8)}
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def run(capsys, arguments):
    assert main(["run", *arguments.split()]) == 0
    return capsys.readouterr().out


def reported_error(text):
    return float(re.search(r"^error +(\S+)", text, re.MULTILINE)[1])


def refusal(capsys, arguments):
    """The one line, having checked that the folder is as it was."""
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert main(["run", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before
    return err


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("source", ["in.safetensors", "in.npz"])
def test_either_format_in_and_out(source, dtype, capsys):
    tensors = layer(dtype)
    save_file(tensors, "in.safetensors")
    np.savez_compressed("in.npz", **tensors)
    out, lse = fs.attention(*tensors.values(), causal=True, window=(5, None), scale=0.3, return_lse=True)
    for target, load in (("out.safetensors", load_file), ("out.npz", np.load)):
        text = run(capsys, f"{source} --causal --window 5, --scale 0.3 -o {target}")
        written = dict(load(target))
        assert written["out"].dtype == ("float32" if (target, dtype) == ("out.npz", "bfloat16") else dtype)
        np.testing.assert_array_equal(written["out"].astype(np.float32), out.astype(np.float32))
        np.testing.assert_array_equal(written["lse"], lse)
        assert 0 < reported_error(text) < float(np.finfo(np.float32).eps * 8 if dtype == "float32" else 2**-8)
    assert sorted(os.listdir()) == ["in.npz", "in.safetensors", "out.npz", "out.safetensors"]


def test_a_file_may_mix_float_types(capsys):
    tensors = layer("float16") | {"q": layer()["q"]}
    save_file(tensors, "in.safetensors")
    assert 0 < reported_error(run(capsys, "in.safetensors -o out.npz")) < 5e-6
    np.testing.assert_array_equal(np.load("out.npz")["out"], fs.attention(*tensors.values()), strict=True)


def test_a_fresh_process_knows_bfloat16():
    save_file(layer("bfloat16"), "in.safetensors")
    command = [sys.executable, "-m", "fourstroke", "run", os.path.abspath("in.safetensors")]
    done = subprocess.run(command, cwd=Path(fs.__file__).parents[1], capture_output=True, text=True, check=True)
    assert "q [2, 9, 4, 16] bfloat16" in done.stdout


@pytest.mark.parametrize("stored", [lambda x: x.astype(np.float64), lambda x: x.astype(">f4"), np.asfortranarray])
def test_arrays_as_numpy_happens_to_save_them(stored, capsys):
    np.savez("in.npz", **{name: stored(tensor) for name, tensor in layer().items()})
    run(capsys, "in.npz -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["out"], fs.attention(*layer().values()), atol=1e-6)


def test_options_in_the_file_are_honoured_and_other_tensors_named(capsys):
    options = {
        "mask": np.random.default_rng(1).random((9, 21)) < 0.7,
        "sinks": np.arange(4.0),
        "kv_lens": np.array([21, 12]),
        "q_offset": 7,
        "causal": True,
        "window": (6, 0),
        "layout": "BSND",
    }
    np.savez("in.npz", **layer(), **options, scale=9.0, **{"[bold]attn_mask\n": np.ones(3)})
    text = run(capsys, "in.npz --scale 0.5 -o out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["out"], fs.attention(*layer().values(), scale=0.5, **options))
    assert reported_error(text) < 5e-6
    assert "not used: [bold]attn_mask" in text
    assert "--scale replaces the file's scale" in text


def test_what_only_looks_like_an_option_is_named_as_not_used(capsys):
    save_file(layer() | {"dropout_p": np.array(0.5)}, "in.safetensors", {"format": "pt", "causal": "true"})
    text = run(capsys, "in.safetensors -o out.npz")
    assert "not used: dropout_p, __metadata__.causal\n" in text
    np.testing.assert_array_equal(np.load("out.npz")["out"], fs.attention(*layer().values()))


def test_a_sound_file_of_8_bit_floats_is_not_called_damaged(capsys):
    save_file(layer() | {"k": layer(ml_dtypes.float8_e4m3fn)["k"]}, "in.safetensors")
    assert "k is F8_E4M3; expected F32, F16 or BF16" in refusal(capsys, "in.safetensors")


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
def test_a_generated_problem(layout, capsys):
    text = run(capsys, f"--batch 2 --heads 4 --kv-heads 2 --q-len 70 --head-dim 32 --causal --layout {layout}")
    assert [line.split()[0] for line in text.splitlines()] == ["input", "options", "kernel", "time", "rate", "error"]
    assert f"many_rows on cpu:{fs.info()['isa']}" in text
    assert "within the tolerance" in text


def test_a_wrong_result_on_generated_data_fails(monkeypatch, capsys):
    attention = fs.attention

    def wrong(*tensors, backend="", **options):
        return attention(*tensors, backend=backend or "auto", **options, scale=0.09 if backend == "auto" else None)

    monkeypatch.setattr(fs, "attention", wrong)
    assert main(["run", "--heads", "2", "--q-len", "64"]) == 1
    assert "BEYOND" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz"])
@needs_posix
def test_the_output_has_ordinary_permissions_or_those_it_had(name, capsys):
    Path("ordinary").touch()
    run(capsys, f"--heads 1 --q-len 4 -o {name}")
    assert os.stat(name).st_mode == os.stat("ordinary").st_mode
    os.chmod(name, 0o640)
    run(capsys, f"--heads 1 --q-len 4 -o {name}")
    assert os.stat(name).st_mode & 0o777 == 0o640


def test_a_write_that_fails_keeps_the_old_output(monkeypatch, capsys):
    def half_write(path, tensors):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(tensor_files, "write", half_write)
    Path("out.npz").write_bytes(b"old")
    assert "No space" in refusal(capsys, "--heads 1 --q-len 4 -o out.npz")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.npz -o out.npz", "no such file"),
        ("in.pt", ".safetensors or .npz"),
        ("in.npz -o out.txt", ".safetensors or .npz"),
        ("in.npz -o ./in.npz", "is the input"),
        pytest.param("in.npz -o link.npz", "is the input", marks=needs_posix),
        ("in.npz -o absent/out.npz", f"cannot write absent{os.sep}out.npz"),
        ("in.npz -o folder.npz", "not a regular file"),
        ("folder.npz", "not a regular file"),
        ("in.npz --heads 4", "--heads"),
        ("in.npz --backend abacus -o out.npz", "abacus"),
        ("--q-len 2000000000 -o out.npz", "GB"),
    ],
)
def test_bad_arguments_are_refused_before_the_work(arguments, cause, monkeypatch, capsys):
    np.savez("in.npz", **layer())
    os.symlink("in.npz", "link.npz")
    os.mkdir("folder.npz")
    monkeypatch.delattr(fs, "attention")
    assert cause in refusal(capsys, arguments)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": None, "key": np.ones(1)}, "no tensor named k; it holds q, v, key"),
        ({"v": np.ones((2, 20, 2, 8), np.float32)}, "20"),
        ({"q": np.ones((9, 16), np.float32)}, "q has"),
        ({"q": np.ones((2, 9, 4, 16), np.int32)}, "int32"),
        ({"q": np.array([{}])}, "cannot read"),
        ({"kv_lens": np.array([3, 99])}, "kv_lens[1] is 99"),
        ({"causal": np.ones(5)}, "causal"),
    ],
)
def test_bad_tensors_are_named(change, cause, capsys):
    np.savez("in.npz", **{name: tensor for name, tensor in (layer() | change).items() if tensor is not None})
    assert cause in refusal(capsys, "in.npz -o out.npz")


@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
def test_a_file_cut_anywhere_is_refused(name, capsys):
    tensor_files.write(Path(name), layer())
    whole = Path(name).read_bytes()
    for length in (0, 5, 60, len(whole) // 2, len(whole) - 1):
        Path(name).write_bytes(whole[:length])
        assert f"cannot read {name}" in refusal(capsys, f"{name} -o out.npz")


@pytest.mark.parametrize("extent", [1 << 12, 1 << 31, 1 << 62])
def test_absurd_sizes_in_headers_are_refused(extent, capsys):
    shape = (1, extent, extent, 64)
    header = json.dumps({"q": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}).encode()
    Path("shape.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    Path("header.safetensors").write_bytes(struct.pack("<Q", extent) + header)
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("shape.npz", "w") as archive:
        archive.writestr("q.npy", member.getvalue())
    for name in os.listdir():
        assert f"cannot read {name}" in refusal(capsys, name)
