"""What torch_npu's manual says that its attention operators compute: one sequence at a time, in float64."""

import math

import torch
from positional_oracle import assert_close, normal

UNLIMITED = 2147483647
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX_MASK = torch.cat([TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, -1)])


def draw_band(random):
    """pre_tokens and next_tokens of a band that is not empty. Either may be negative."""
    before = random.choice([random.randint(-8, 12), random.randint(0, 5), 65536, UNLIMITED])
    return before, max(-before, random.choice([0, random.randint(-8, 12), random.randint(-3, 3), UNLIMITED]))


def outside_band(queries, keys, pre_tokens, next_tokens, corner="top left"):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if corner == "top left" else keys - queries)
    return (ahead < -pre_tokens) | (ahead > next_tokens)


def hidden_by_mode(mode, queries, keys, pre_tokens, next_tokens, prefix=0, is_cut=False):
    """[queries, keys], apart from what a full atten_mask hides."""
    if mode == 0:
        return outside_band(queries, keys, pre_tokens, next_tokens)
    if mode == 1:
        return torch.zeros(queries, keys, dtype=torch.bool)
    if mode == 4 or (mode in (7, 8) and is_cut):
        return outside_band(queries, keys, pre_tokens, next_tokens, "bottom right")
    causal = outside_band(queries, keys, UNLIMITED, 0, "top left" if mode in (2, 8) else "bottom right")
    return causal & (torch.arange(keys) >= prefix) if mode in (5, 6) else causal


def attention(q, k, v, scale, hidden=None, bias=0, sink=None):
    """out [Sq, N, D] and lse [N, Sq], from [S, N, D]. The bias is added after the scale."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ind,jnd->nij", q, k) * scale + bias
    weights = scores.exp() if hidden is None else scores.exp() * ~hidden
    total = weights.sum(-1) + (0 if sink is None else sink.exp()[:, None])
    divisor = total.where(total > 0, 1)
    return torch.einsum("nij,jnd->ind", weights / divisor[..., None], v), divisor.log().where(total > 0, -math.inf)


def lay_out(x, layout):
    """From [B, S, N, D] or [T, N, D]."""
    if layout == "NSD":
        return lay_out(x, "BNSD")[0]
    x = torch.einsum(f"{'BSND' if x.ndim == 4 else 'TND'}->{layout.replace('H', 'ND')}", x).contiguous()
    return x.flatten(-2) if "H" in layout else x


def padded(x, size, dim=0, value=0.0):
    shape = list(x.shape)
    shape[dim] = size - shape[dim]
    return torch.cat([x, x.new_full(shape, value)], dim)


def assert_same_results(out, lse, leaves, exact_out, exact_lse, exact_leaves, unseen):
    """Also the gradients through both, if there are any. `unseen` is the operator's lse of a row that sees no key."""
    assert_close(out, exact_out)
    assert (lse.shape, lse.dtype) == (exact_lse.shape, torch.float32)
    seen = exact_lse.isfinite()
    assert (lse[~seen] == unseen).all()
    torch.testing.assert_close(lse[seen].double(), exact_lse[seen], rtol=0, atol=5e-6)
    if any(x.requires_grad for x in leaves):
        d_out, d_lse = normal(*out.shape, seed=8), normal(*lse.shape, seed=9)[seen]
        loss, exact_loss = (
            (a * d_out).sum() + (b[seen] * d_lse).sum() for a, b in ((out, lse), (exact_out, exact_lse))
        )
        assert_same_gradients(loss, leaves, exact_loss, exact_leaves)


def assert_same_gradients(loss, leaves, exact_loss, exact_leaves):
    """All in one norm, since one of them alone may be exactly zero, as when each row sees one key."""
    gradients = (
        torch.cat([x.flatten() for x in torch.autograd.grad(result, inputs, materialize_grads=True)])
        for result, inputs in ((loss, leaves), (exact_loss, exact_leaves))
    )
    assert_close(*gradients)
