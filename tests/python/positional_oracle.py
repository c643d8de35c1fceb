"""Attention under rules of position, in PyTorch and float64, so that autograd gives the exact gradients."""

import math

import torch


def attention(q, k, v, *, scale=None, causal=False, window=(None, None), softcap=None, alibi_slopes=None):
    """(out, lse) for q [..., Sq, Hq, D], where every row sees a key."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...ihd,...jhd->...hij", q, k) * (scale or q.shape[-1] ** -0.5)
    ahead = torch.arange(k.shape[-3]) - torch.arange(k.shape[-3] - q.shape[-3], k.shape[-3])[:, None]
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * ahead.abs()
    left, right = (math.inf if side is None else side for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    return torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1), v), scores.logsumexp(-1)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)).to(dtype)


def exact_leaves(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def assert_close(actual, exact):
    """Relative L2 error of 5e-6 in float32; in 16 bits, twice that of rounding."""
    assert actual.shape == exact.shape
    allowed = 2 * (exact.to(actual.dtype) - exact).norm() if actual.itemsize == 2 else 5e-6 * exact.norm()
    error = (actual - exact).norm()
    assert error <= allowed, f"the error is {error:.3g}; {allowed:.3g} is allowed"
