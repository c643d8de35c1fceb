"""Calls with tensors on an NPU. test_ascend_npu.py runs these in a process that has the model as its board."""

import ctypes
import dataclasses
import os

import fourstroke as fs
import numpy as np
import pytest
from fourstroke import _arrays, _core
from fourstroke._arrays.framework import Framework, from_list
from fourstroke._tools.check.model import LIBRARY

POINTER, SIZE = ctypes.c_void_p, ctypes.c_uint64
_pointer_of = ctypes.PYFUNCTYPE(POINTER, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Driver(ctypes.Structure):
    _fields_ = (
        ("unused", SIZE * 4),
        ("allocate", ctypes.CFUNCTYPE(ctypes.c_char_p, SIZE, POINTER)),
        ("release", POINTER),
        ("copy", ctypes.CFUNCTYPE(ctypes.c_char_p, POINTER, POINTER, SIZE, ctypes.c_bool)),
        ("launch", POINTER),
        ("synchronize", ctypes.CFUNCTYPE(ctypes.c_char_p, POINTER)),
    )


_entry = ctypes.CDLL(os.environ["FOURSTROKE_ASCEND_LIBRARY"]).fourstroke_ascend_driver
_entry.restype = ctypes.POINTER(Driver)
DRIVER = _entry().contents
STREAM = POINTER()
ctypes.CDLL(str(LIBRARY))._Z17aclrtCreateStreamPPv(ctypes.byref(STREAM))


class NpuArray:
    """A copy of a NumPy array on the device, with the same strides. Reading it waits for the caller's stream alone."""

    device = "npu:0"

    def __init__(self, values, *, upload=True):
        low, high = np.lib.array_utils.byte_bounds(values)
        self.size, self.start, offset = high - low, POINTER(), values.ctypes.data - low
        assert DRIVER.allocate(self.size, ctypes.byref(self.start)) is None
        assert not upload or DRIVER.copy(self.start, low, self.size, True) is None
        memory = (ctypes.c_uint8 * self.size).from_address(self.start.value)
        self.view = np.ndarray(values.shape, values.dtype, memory, offset, values.strides)

    def __getitem__(self, index):
        part = object.__new__(NpuArray)
        vars(part).update(vars(self), view=self.view[index])
        return part

    def __dlpack__(self, **ignored):
        capsule = _core.to_dlpack(self.view).__dlpack__()
        ctypes.c_int32.from_address(_pointer_of(capsule, b"dltensor") + 8).value = 12  # kDLExtDev
        return capsule

    def numpy(self):
        assert DRIVER.synchronize(STREAM) is None
        memory = np.empty(self.size, np.uint8)
        assert DRIVER.copy(memory.ctypes.data, self.start, self.size, False) is None
        return np.ndarray(
            self.view.shape, self.view.dtype, memory, self.view.ctypes.data - self.start.value, self.view.strides
        )


class Npu(Framework):
    stream_handle = STREAM.value

    def is_on_npu(self, array):
        return True

    def empty(self, like, shape, strides, dtype):
        return NpuArray(np.empty(shape, dtype), upload=False)

    def stream(self, like):
        return self.stream_handle

    def upload(self, like, values):
        return NpuArray(from_list(values))


_arrays.FRAMEWORKS[NpuArray] = Npu()


def on_npu(value):
    if isinstance(value, fs.Quantized):
        return dataclasses.replace(value, data=NpuArray(value.data), scales=NpuArray(value.scales))
    return NpuArray(value) if isinstance(value, np.ndarray) else value


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32).astype(dtype)


def expect_close(got, q, k, v, **options):
    wanted = fs.attention(q, k, v, backend="reference", return_lse=True, **options)
    np.testing.assert_allclose(got[0].numpy(), wanted[0], atol=2e-3, rtol=2e-3)
    np.testing.assert_allclose(got[1].numpy(), wanted[1], atol=2e-3)


def expect_right(q, k, v, **options):
    given = {name: on_npu(value) for name, value in options.items()}
    expect_close(fs.attention(*map(on_npu, (q, k, v)), return_lse=True, **given), q, k, v, **options)


def test_strided_tensors_are_taken_in_place_with_all_that_models_need():
    q, k, v = (
        normal(3, 33, 8, 64)[:, :, 1:7, 8:48],
        normal(2, 3, 150, 2, 40)[1],
        normal(3, 2, 150, 24).transpose(0, 2, 1, 3),
    )
    lengths = {"kv_lens": np.array([150, 20, 99], np.int32), "kv_starts": [7, 0, 70], "q_offset": [117, 3, 80]}
    expect_right(
        q, k, v, causal=True, chunk=90, softcap=4.0, sinks=normal(6), mask=normal(3, 1, 33, 150) > -1, **lengths
    )
    overlapping_rows = np.lib.stride_tricks.as_strided(normal(200, dtype=np.float32), (33, 150), (4, 4))
    expect_right(q, k, v, mask=overlapping_rows)


def test_packed_sequences_whose_lengths_only_the_device_knows():
    q, k, v = normal(75, 4, 32), normal(400, 2, 32), normal(400, 2, 48)
    expect_right(q, k, v, layout="thd", causal=True, cu_seqlens_q=[2, 3, 3, 70], cu_seqlens_k=[0, 150, 151, 390])


@pytest.mark.parametrize("granularity", ["token", "channel"])
def test_paged_int8_keys_with_their_scales_on_the_device(granularity):
    def pool(role, width):
        whole = fs.quantize(normal(1, 256, 2, width), "int8", role=role, granularity=granularity)
        scales = whole.scales.reshape(8, 32, 2, 1) if granularity == "token" else whole.scales
        return dataclasses.replace(whole, data=whole.data.reshape(8, 32, 2, width), scales=scales)

    table = np.array([[5, 0, 7, 2, -9], [1, 6, -1, 99, -9]], np.int32)[:, :4]
    expect_right(normal(2, 1, 8, 64), pool("k", 64), pool("v", 32), block_table=table, kv_lens=[120, 33])


def test_one_plan_serves_any_lengths_and_fills_the_real_parts_cores():
    q, q_rope, pool, k_rope = normal(3, 1, 16, 64), normal(3, 1, 16, 16), normal(60, 128, 1, 64), normal(60, 128, 1, 16)
    tensors = {"q_rope": q_rope, "k_rope": k_rope, "block_table": np.arange(60).reshape(20, 3).T}
    latents = on_npu(pool)
    inputs = on_npu(q), latents, latents[..., :48]
    plan = fs.plan(
        *inputs, kv_lens=[1, 1, 1], overrides={"kv_splits": 7}, **{name: on_npu(x) for name, x in tensors.items()}
    )
    assert (plan.to_dict()["target"], plan.to_dict()["cores_used"]) == ("ascend-910b4", 20)
    for lengths in ([2560, 0, 130], [5, 700, 1]):
        got = plan.run(*inputs, kv_lens=on_npu(np.array(lengths)), return_lse=True)
        expect_close(got, q, pool, pool[..., :48], kv_lens=lengths, **tensors)


def test_nonsense_in_the_tables_reads_nothing_outside_the_tensors():
    q, pool = on_npu(normal(20, 2, 16)), on_npu(normal(4, 32, 1, 16))
    tables = {
        "block_table": [[9, -3], [2**31, 1]],
        "kv_lens": [2**40, 64],
        "kv_starts": [-5, 999],
        "cu_seqlens_q": [-4, 7, 90],
    }
    assert np.isfinite(fs.attention(q, pool, pool, layout="thd", **tables).numpy()).all()


def test_host_arrays_are_copied():
    q, k = normal(1, 20, 2, 32)[..., ::-1], normal(1, 90, 1, 32)
    np.testing.assert_array_equal(
        fs.attention(q, k, k, backend="ascend"), fs.attention(q, k, k, backend="ascend-model:910b4")
    )


def test_what_the_copies_cannot_follow_is_refused():
    x = on_npu(normal(1, 8, 2, 16))
    for q, options, cause in [
        (x[:, ::-1], {}, "q has a negative stride"),
        (on_npu(normal(1, 8, 2, 32))[..., ::2], {}, "the last axis of q has a stride of 2"),
        (x, {"mask": on_npu(np.ones((8, 1), bool))}, "the last axis of mask"),
        (x, {"mask": np.ones((8, 8), bool)}, "mask is in host memory"),
        (x, {"sinks": on_npu(np.ones(2))}, "float64"),
        (x, {"backend": "ascend-model:910b4"}, "q is on Ascend device 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fs.attention(q, x, x, **options)


@pytest.mark.parametrize("operator", ["training", "inference"])
def test_the_operators_of_torch_npu_give_the_device_what_it_takes(monkeypatch, operator):
    torch = pytest.importorskip("torch")
    from fourstroke import torch_npu

    def attend_on_npu(q, k, v, *, out=None, return_lse=False, **options):
        def moved(x):
            return NpuArray(x.numpy()) if isinstance(x, torch.Tensor) else x

        results = fs.attention(
            *map(moved, (q, k, v)), return_lse=True, **{name: moved(x) for name, x in options.items()}
        )
        result, lse = (torch.from_numpy(x.numpy()) for x in results)
        result = result if out is None else out.copy_(result)
        return (result, lse) if return_lse else result

    def call():
        def tensor(*shape):
            return torch.from_numpy(normal(*shape))

        if operator == "training":
            hidden = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
            return torch_npu.npu_fusion_attention(
                tensor(50, 4, 32),
                tensor(70, 2, 32),
                tensor(70, 2, 16),
                4,
                "TND",
                atten_mask=hidden,
                sparse_mode=3,
                scale=0.2,
                actual_seq_qlen=[9, 50],
                actual_seq_kvlen=[20, 70],
            )[0]
        latents = tensor(4, 128, 512)
        return torch_npu.npu_fused_infer_attention_score(
            tensor(2, 16, 1, 512),
            latents,
            latents,
            query_rope=tensor(2, 16, 1, 64),
            key_rope=tensor(4, 128, 64),
            num_heads=16,
            num_key_value_heads=1,
            input_layout="BNSD",
            scale=0.05,
            block_table=torch.tensor([[2, 0], [3, 1]], dtype=torch.int32),
            block_size=128,
            actual_seq_lengths_kv=[200, 77],
        )[0]

    on_cpu = call()
    monkeypatch.setattr(torch_npu._call, "attend", attend_on_npu)
    torch.testing.assert_close(call(), on_cpu, atol=2e-3, rtol=2e-3)
