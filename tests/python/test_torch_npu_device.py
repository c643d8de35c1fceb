"""What can be known without an NPU about the operators on its tensors."""

import pytest

torch = pytest.importorskip("torch")

from fourstroke.torch_npu import _call, npu_fused_infer_attention_score, npu_fusion_attention  # noqa: E402
from torch_npu_oracle import PREFIX_MASK, TRIANGLE  # noqa: E402


def on_device(*shape, dtype=torch.float16):
    """A meta tensor has no values, so a call that tried to read any would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each call that would reach the device's kernel."""

    def attend(q, k, v, out=None, return_lse=False, **options):
        seen.append({"q": q, "k": k, "v": v, "out": out} | options)
        assert all(x.is_meta for x in seen[-1].values() if isinstance(x, torch.Tensor))
        out = q.new_empty(*q.shape[:-1], v.shape[-1]) if out is None else out
        return (out, q.new_empty(q.transpose(-2, -3).shape[:-1], dtype=torch.float32)) if return_lse else out

    seen = []
    monkeypatch.setattr(_call, "attend", attend)
    return seen


def owner(x):
    return x if x._base is None else x._base


@pytest.mark.parametrize(("layout", "shape"), [("BSH", (2, 5, 32)), ("SBH", (5, 2, 32)), ("BNSD", (2, 4, 5, 8))])
def test_training_works_in_place(launches, layout, shape):
    inputs = {name: on_device(*shape) for name in "qkv"}
    pse, mask = on_device(1, 4, 5, 5), on_device(5, 5, dtype=torch.bool)
    inputs["out"] = npu_fusion_attention(*inputs.values(), 4, layout, pse, None, mask)[0]
    assert all(owner(launches[0][name]) is owner(x) for name, x in inputs.items())


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ({"sparse_mode": 3}, 1),
        ({"sparse_mode": 3, "pse": on_device(1, 4, 1024, 6)}, 1),
        ({"sparse_mode": 6, "prefix": [2, 2]}, 1),
        ({"sparse_mode": 6, "prefix": [2, 3]}, 2),
    ],
)
def test_packed_training_reads_no_values(launches, arguments, count):
    q, mask = on_device(9, 4, 8), (PREFIX_MASK if "prefix" in arguments else TRIANGLE).to("meta")
    results = npu_fusion_attention(
        q, q, q, 4, "TND", atten_mask=mask, actual_seq_qlen=[3, 9], actual_seq_kvlen=[3, 9], **arguments
    )
    assert all(x.is_meta for x in results[:4]) and len(launches) == count


@pytest.mark.parametrize("page", [(16, 8), (1, 16, 8)])
@pytest.mark.parametrize(
    ("layout", "shape"), [("BSH", (2, 3, 32)), ("BNSD_NBSD", (2, 4, 3, 8)), ("TND_NTD", (3, 4, 8))]
)
def test_inference_works_in_place_and_reads_no_values(launches, layout, shape, page):
    inputs = {name: on_device(*shape) for name in ("q", "q_rope")}
    inputs |= {name: on_device(9, *page) for name in ("k", "v", "k_rope")}
    inputs["block_table"] = on_device(2, 5, dtype=torch.int32)
    inputs["out"], lse = npu_fused_infer_attention_score(
        *(inputs[name] for name in "qkv"),
        query_rope=inputs["q_rope"],
        key_rope=inputs["k_rope"],
        block_table=inputs["block_table"],
        block_size=16,
        atten_mask=TRIANGLE.to("meta"),
        sparse_mode=3,
        actual_seq_lengths=[1, 3],
        actual_seq_lengths_kv=[20, 7],
        num_heads=4,
        num_key_value_heads=1,
        input_layout=layout,
        softmax_lse_flag=True,
    )
    assert lse.is_meta and all(owner(launches[0][name]) is owner(x) for name, x in inputs.items())
