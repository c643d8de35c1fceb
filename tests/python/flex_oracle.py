"""PyTorch's uncompiled FlexAttention in float64, as the judge of ours."""

import math

import fourstroke.torch
import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention.flex_attention import noop_mask

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def uncompiled(q, k, v, score_mod=None, block_mask=None, scale=None, **unused):
    """What flex_attention computes without torch.compile, less a second of tracing and its refusal of gradients."""
    mask = (block_mask.mask_mod if block_mask else noop_mask,)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out, lse, _ = math_attention(q, k, v, score_mod or (lambda score, *indices: score), mask, scale, {})
    return out, lse * math.log(2)


def qkv(batch=2, heads=4, kv_heads=2, queries=70, keys=150, width=16, v_width=24):
    shapes = (batch, heads, queries, width), (batch, kv_heads, keys, width), (batch, kv_heads, keys, v_width)
    return [torch.randn(shape) for shape in shapes]


def assert_near(ours, theirs, tolerance, name=""):
    assert ours.shape == theirs.shape, name
    error = (ours.double() - theirs).norm()
    assert error <= tolerance * max(theirs.norm(), 0.01 * theirs.numel() ** 0.5), (name, error, theirs.norm())


def assert_like_pytorch(inputs, make_score_mod=None, tables=(), dtype=torch.float32, judge=uncompiled, **options):
    """The result, the lse, and every gradient through both. make_score_mod takes the tables that are learned."""

    def run(attend, inputs, tables):
        leaves = [x.detach().requires_grad_() for x in (*inputs, *tables)]
        score_mod = make_score_mod and make_score_mod(*leaves[3:])
        out, lse = attend(*leaves[:3], score_mod, enable_gqa=True, return_lse=True, **options)
        generator = torch.Generator().manual_seed(1)
        d_out, d_lse = (torch.randn(x.shape, generator=generator).to(dtype).to(x.dtype) for x in (out, lse))
        return out, lse, *torch.autograd.grad((out, lse), leaves, (d_out, d_lse), materialize_grads=True)

    inputs = [x.to(dtype) for x in inputs]
    ours = run(fourstroke.torch.flex_attention, inputs, tables)
    theirs = run(judge, [x.double() for x in inputs], [x.double() for x in tables])
    assert ours[0].dtype is dtype and ours[1].dtype is torch.float32
    for name, a, b in zip(["out", "lse", "dq", "dk", "dv", *range(len(tables))], ours, theirs, strict=True):
        assert_near(a, b, TOLERANCES[dtype], name)
