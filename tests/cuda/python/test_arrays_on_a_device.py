"""From Python's call to the kernel and back, with the emulator as the GPU and a stand-in for CuPy as the framework."""

import ctypes
import dataclasses

import fourstroke as fs
import numpy as np
import pytest
from fourstroke import _core
from fourstroke._tools.accuracy import relative_error, tolerance
from fourstroke._tools.cli import main, on_cuda, selftest
from fourstroke._tools.workload import Shape

EMULATOR = ctypes.CDLL(_core.__file__)
EMULATOR.allocate_on_device.restype = ctypes.c_void_p
STREAM = 0x7F00_1234_5670
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclasses.dataclass
class Device:
    """As in CuPy, one device is current, and `with` changes which."""

    index: int
    entered = [0]  # noqa: RUF012

    def __enter__(self):
        self.entered.append(self.index)

    def __exit__(self, *error):
        self.entered.pop()

    def __str__(self):
        return f"cuda:{self.index}"


class Streamless:
    """A DLPack producer on a CUDA device. `values` is the host's view of its memory."""

    __cuda_array_interface__ = property(lambda self: {})

    def __init__(self, values, device=0):
        self.values, self.device, self.streams = values, Device(device), []

    def __getitem__(self, index):
        return type(self)(self.values[index])

    def __dlpack_device__(self):
        return 2, self.device.index

    def __dlpack__(self, stream=None, **others):
        self.streams.append(stream)
        capsule = _core.to_dlpack(self.values).__dlpack__()
        (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)[:] = self.__dlpack_device__()
        return capsule


class DeviceArray(Streamless):
    """It is its own namespace. As in CuPy, the stream that it names and new arrays are the current device's."""

    __cuda_array_interface__ = property(lambda self: {"stream": STREAM + Device.entered[-1]})
    newest = None

    def __array_namespace__(self):
        return DeviceArray

    @staticmethod
    def empty(shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        memory = (ctypes.c_uint8 * size).from_address(EMULATOR.allocate_on_device(ctypes.c_size_t(size)))
        DeviceArray.newest = DeviceArray(np.ndarray(shape, dtype, memory), Device.entered[-1])
        return DeviceArray.newest

    @staticmethod
    def asarray(values):
        array = DeviceArray.empty(values.shape, values.dtype)
        array.values[...] = values
        return array


def decode(dtype="float16"):
    return Shape(2, 8, 2, 1, 1100, 64, 64, dtype).random()


def on_device(arrays, device=0):
    with Device(device):
        return [DeviceArray.asarray(array) for array in arrays]


def moved(codes):
    return dataclasses.replace(codes, data=DeviceArray.asarray(codes.data), scales=DeviceArray.asarray(codes.scales))


def last_stream():
    return ctypes.c_size_t.in_dll(EMULATOR, "last_stream_and_workspace").value


def check(out, q, k, v, **options):
    exact = fs.attention(*(x.astype(np.float64) for x in (q, k, v)), backend="reference", **options)
    assert type(out) is DeviceArray
    assert relative_error(out.values, exact) <= tolerance(exact, q.dtype)


@pytest.mark.parametrize(("backend", "queries"), [("auto", 1), ("cuda:hopper", 40)])
def test_the_stream_and_the_workspace_are_those_of_the_framework(backend, queries):
    arrays = Shape(1, 4, 1, queries, 1100, 64, 32).random()
    q, k, v = on_device(arrays)
    options = {"kv_lens": [1000], "window": [None, 0]}
    out, lse = fs.attention(q, k, v, return_lse=True, backend=backend, **options)
    workspace = DeviceArray.newest.values
    check(out, *arrays, **options)
    np.testing.assert_allclose(lse.values, fs.attention(*arrays, return_lse=True, **options)[1], rtol=1e-5)
    stream, used = (ctypes.c_size_t * 2).in_dll(EMULATOR, "last_stream_and_workspace")
    assert (stream, used) == (STREAM, workspace.ctypes.data)
    assert q.streams == k.streams == v.streams == [STREAM]
    assert workspace.nbytes == fs.plan(q, k, v, backend=backend, **options).to_dict()["workspace_bytes"]


def test_a_call_follows_the_device_of_q_and_not_the_current_one():
    arrays = decode()
    out = fs.attention(*on_device(arrays, device=1), kv_lens=[9, 1000])
    check(out, *arrays, kv_lens=[9, 1000])
    assert (out.device, last_stream(), Device.entered) == (Device(1), STREAM + 1, [0])


def test_every_producer_is_told_the_stream_that_the_call_runs_on():
    class OnAnotherStream(Streamless):
        __cuda_array_interface__ = property(lambda self: {"stream": 77})

    q, k, v = on_device(decode())
    k, v = OnAnotherStream(k.values), Streamless(v.values)
    fs.attention(q, k, v)
    assert k.streams == v.streams == [STREAM]
    assert fs.plan(v[:, :1], v, v).to_dict()["kernel"] == "decode"


def test_merge_joins_two_halves_of_the_keys():
    arrays = decode()
    q, k, v = on_device(arrays, device=1)
    halves = [
        fs.attention(q, k, v, return_lse=True, **half) for half in ({"kv_lens": [500, 0]}, {"kv_starts": [500, 0]})
    ]
    fs.attention(*on_device(arrays))
    out, lse = fs.merge(*zip(*halves, strict=True))
    assert (out.device, lse.device, last_stream()) == (Device(1), Device(1), STREAM + 1)
    expected = fs.attention(*arrays, return_lse=True)
    np.testing.assert_allclose(out.values, expected[0], atol=3e-4)
    np.testing.assert_allclose(lse.values, expected[1], rtol=1e-5)
    with pytest.raises(ValueError, match="33 parts; on CUDA, the limit is 32"):
        fs.merge(33 * [out], 33 * [lse])
    with pytest.raises(ValueError, match=r"lses\[0\] is in host memory; expected it on CUDA device 1"):
        fs.merge([out], [lse.values])


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_write_kv_fills_pages_as_on_the_cpu(layout):
    _, k, v = (x[0, :5] for x in decode("bfloat16"))
    blank = np.zeros((3, 4, 2, 64) if layout == "bshd" else (3, 2, 4, 64), k.dtype)
    pools = [fs.quantize(blank, "int8", role="k", layout=layout), blank]
    copies = [moved(pools[0]), DeviceArray.asarray(blank)]
    fs.write_kv(k, v, *pools, [7, -1, 0, 7, 11], layout=layout)
    fs.write_kv(*on_device([k, v]), *copies, [7, -1, 0, 7, 11], layout=layout)
    assert last_stream() == STREAM
    for found, wanted in ((copies[0].data, pools[0].data), (copies[0].scales, pools[0].scales), (copies[1], blank)):
        assert wanted.any()
        np.testing.assert_array_equal(found.values, wanted)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"format": "mxfp8"}, "k_pool is mxfp8; on CUDA, expected floats, int8 or fp8_e4m3"),
        ({"format": "int8", "symmetric": False}, "k_pool has zero_points"),
        ({"format": "int8", "granularity": "channel"}, "k_pool has a scale for each channel"),
    ],
)
def test_write_kv_names_the_pools_that_it_does_not_take(how, message):
    pool = fs.quantize(np.ones((2, 4, 1, 32), np.float16), role="k", **how)
    pool = dataclasses.replace(pool, **{name: DeviceArray(array) for name, array in pool._arrays().items()})
    with pytest.raises(ValueError, match=message):
        fs.write_kv(DeviceArray(np.ones((1, 1, 32), np.float16)), None, pool, None, [0])


def test_out_is_written_in_place_with_its_strides():
    arrays = decode()
    out = DeviceArray.asarray(np.zeros((2, 1, 8, 128), np.float16))
    half = out[..., 64:]
    assert fs.attention(*on_device(arrays), out=half) is half
    check(half, *arrays)
    assert not out.values[..., :64].any()


def test_codes_on_the_device_are_read_in_place():
    q, k, v = decode("bfloat16")
    codes = [fs.quantize(k, "int8", role="k"), fs.quantize(v, "fp8_e4m3", role="v")]
    check(fs.attention(DeviceArray.asarray(q), *map(moved, codes)), q, *(x.dequantize() for x in codes))


def test_selftest_passes(monkeypatch, capsys):
    monkeypatch.setattr(on_cuda, "need_torch", lambda: None)
    monkeypatch.setattr(on_cuda, "upload", DeviceArray.asarray)
    monkeypatch.setattr(on_cuda, "download", lambda array: array.values)
    assert main(["selftest", "--device", "cuda"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "cuda" in line]
    assert [row[:2] for row in rows] == [["cuda", "ok"], ["cuda:hopper", "ok"]]
    assert int(rows[0][2]) > 40 and int(rows[1][2]) >= 20
    first = next(selftest._problems())
    monkeypatch.setattr(selftest, "_problems", lambda: [first])
    assert main(["selftest", "--device", "cuda", "--alone"]) == 0
    assert "hopper" not in capsys.readouterr().out


def test_a_framework_that_names_no_stream_is_refused():
    with pytest.raises(TypeError, match="Streamless, which does not say what stream"):
        fs.attention(*map(Streamless, decode()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": decode()[1]}, "k is in host memory; expected it on CUDA device 0"),
        ({"v": DeviceArray(decode()[2], device=1)}, "v is on CUDA device 1; expected it on CUDA device 0"),
        ({"q": decode()[0]}, "k is on CUDA device 0; expected it in host memory"),
        ({"kv_lens": np.array([1, 2])}, "kv_lens is in host memory"),
        ({"out": decode()[0]}, "out is in host memory"),
        ({"backend": "cpu"}, "q is on CUDA device 0; backend 'cpu"),
        ({"backend": "cuda:hopper", "alibi_slopes": 8 * [0.5]}, "'cuda:hopper' does not take alibi_slopes"),
        ({"window": (16, 0), "keep_first": 4}, "'cuda' does not take keep_first"),
        ({"dropout_p": 0.1}, "'cuda' does not take dropout_p"),
        (dict(zip("qkv", map(DeviceArray, decode("float32")), strict=True)), "q is float32; on CUDA, expected float16"),
    ],
)
def test_what_cuda_does_not_take_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.attention(**dict(zip("qkv", map(DeviceArray, decode()), strict=True)) | changes)


def test_functions_for_the_cpu_refuse_cuda_arrays():
    k = DeviceArray(decode()[1])
    with pytest.raises(ValueError, match="x is on device cuda:0; expected the CPU"):
        fs.quantize(k, "int8", role="k")
