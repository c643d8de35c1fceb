"""npu_fusion_attention against the float64 oracle."""

import inspect
import math
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import torch_npu_oracle as oracle  # noqa: E402
from fourstroke.torch_npu import _call, npu_fusion_attention  # noqa: E402
from positional_oracle import assert_close, exact_leaves, normal  # noqa: E402
from torch_npu_oracle import PREFIX_MASK, TRIANGLE, UNLIMITED, draw_band, lay_out, padded  # noqa: E402

SCALE = 0.3
LOWEST = torch.finfo(torch.float32).min
SEEDED = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def lse_of(results):
    _, softmax_max, softmax_sum, *_ = results
    assert softmax_max.is_contiguous() and softmax_sum.is_contiguous()
    copies = softmax_max + softmax_sum.log()
    assert torch.equal(copies, copies[..., :1].expand(*copies.shape[:-1], 8))
    return copies[..., 0]


def check(results, leaves, exact_out, exact_lse, exact):
    out, lse = results[0], lse_of(results)
    assert out.is_contiguous() and results[3].shape == (0,) and results[4:] == (0, 0, 0)
    oracle.assert_same_results(out, lse, leaves, exact_out, exact_lse, exact, unseen=LOWEST)


def test_the_parameters_are_those_of_the_vendors_schema():
    found = [
        name if p.default is p.empty else f"{name}={p.default!r}"
        for name, p in inspect.signature(npu_fusion_attention).parameters.items()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert " ".join(found) == (
        "query key value head_num input_layout pse=None padding_mask=None atten_mask=None scale=1.0 keep_prob=1.0 "
        "pre_tockens=2147483647 next_tockens=2147483647 inner_precise=0 prefix=None actual_seq_qlen=None "
        "actual_seq_kvlen=None sparse_mode=0 gen_mask_parallel=True sync=False softmax_layout='' sink=None "
        "dropout_mask=None seed=0 offset=0"
    )


@pytest.mark.parametrize("mode", range(7))
@SEEDED
@given(st.randoms(use_true_random=True))
def test_padded_layouts(mode, random):
    layout = random.choice(["BSH", "SBH", "BSND", "BNSD"])
    batch, queries, keys, kv_heads = (random.randint(1, most) for most in (3, 20, 20, 2))
    heads = kv_heads * random.randint(1, 3)
    band, prefix = draw_band(random), [random.choice([keys // 2, random.randint(0, keys)]) for _ in range(batch)]
    inputs = {
        "q": normal(batch, queries, heads, 8),
        "k": normal(batch, keys, kv_heads, 8, seed=1),
        "v": normal(batch, keys, kv_heads, random.choice([8, 5]), seed=2),
    }
    if random.random() < 0.5:
        inputs["pse"] = normal(random.choice([1, batch]), heads, random.choice([1, queries]), keys, seed=3)
    if random.random() < 0.3:
        inputs["sink"] = normal(heads)
    trained = random.random() < 0.7
    leaves = [x.requires_grad_(trained) for x in inputs.values()]
    exact = dict(zip(inputs, exact_leaves(*leaves), strict=True))

    hidden = torch.stack([oracle.hidden_by_mode(mode, queries, keys, *band, n)[None] for n in prefix])
    mask = PREFIX_MASK if mode == 6 else TRIANGLE
    if mode in (0, 1, 5):
        mask = normal(*random.choice([(), (1, 1), (batch, 1), (batch, heads)]), queries, keys, seed=4) > 0.5
        hidden = hidden | mask
        mask = mask.to(random.choice([torch.bool, torch.uint8]))
    q, k, v = (lay_out(inputs[name], layout) for name in "qkv")
    by_position = inputs.get("pse"), None, mask, SCALE, 1.0, *band, 0, prefix if mode >= 5 else None, None, None, mode
    results = npu_fusion_attention(q, k, v, heads, layout, *by_position, sink=inputs.get("sink"))

    biases = exact["pse"].expand(batch, -1, -1, -1) * SCALE if "pse" in exact else [0] * batch
    parts = [
        oracle.attention(*(exact[name][b] for name in "qkv"), SCALE, hidden[b], biases[b], exact.get("sink"))
        for b in range(batch)
    ]
    exact_out, exact_lse = (torch.stack(x) for x in zip(*parts, strict=True))
    check(results, leaves, lay_out(exact_out, layout), exact_lse, list(exact.values()))


def exact_packed(q, k, v, q_lens, kv_lens, rules, softmax_layout=""):
    """`rules` has each sequence's further arguments for the oracle. Tokens after the last sequence see nothing."""
    qs, ks, vs = (x[: sum(n)].split(n) for x, n in ((q, q_lens), (k, kv_lens), (v, kv_lens)))
    parts = [oracle.attention(*x, SCALE, *rule) for *x, rule in zip(qs, ks, vs, rules, strict=True)]
    outs, lses = zip(*parts, strict=True)
    lse = torch.cat([(x.T if softmax_layout == "TND" else x).flatten() for x in lses])
    return padded(torch.cat(outs), len(q)), padded(lse, q.shape[:2].numel(), value=-math.inf).view(q.shape[:2])


@pytest.mark.parametrize("mode", [0, 1, 2, 3, 4, 6, 7, 8])
@SEEDED
@given(st.randoms(use_true_random=True))
def test_packed_sequences(mode, random):
    batch = random.randint(1, 3)
    q_lens, kv_lens = ([random.randint(1, 12) for _ in range(batch)] for _ in range(2))
    if random.random() < 0.4:
        q_lens.insert(place := random.randint(0, batch), 0)
        kv_lens.insert(place, 0)
    unused = random.choice([0, 0, 2])
    q_ends, k_ends = ([*accumulate(lengths), *[0] * unused] for lengths in (q_lens, kv_lens))
    band = draw_band(random)
    if mode >= 7 and batch > 1:
        band = random.choice([12, UNLIMITED]), max(band[1], -12)
    prefix = [random.randint(0, keys) for keys in kv_lens]
    softmax_layout = random.choice(["", "TND"])

    tokens = sum(q_lens) + unused, sum(kv_lens) + unused
    leaves = [normal(tokens[0], 4, 8), normal(tokens[1], 2, 8), normal(tokens[1], 2, 5)]
    exact = exact_leaves(*leaves)
    trained = random.random() < 0.7
    full = normal(max(q_lens), max(kv_lens)) > (0.5 if mode < 2 else math.inf)
    results = npu_fusion_attention(
        *(x.requires_grad_(trained) for x in leaves),
        4,
        "TND",
        atten_mask=full if mode < 2 else PREFIX_MASK if mode == 6 else TRIANGLE,
        scale=SCALE,
        pre_tockens=band[0],
        next_tockens=band[1],
        prefix=prefix + [0] * unused,
        actual_seq_qlen=q_ends,
        actual_seq_kvlen=tuple(k_ends),
        sparse_mode=mode,
        softmax_layout=softmax_layout,
    )

    cut = [index for index, queries in enumerate(q_lens) if queries][-1 if mode == 7 else 0]
    rules = [
        [oracle.hidden_by_mode(mode, queries, keys, *band, n, index == cut) | full[:queries, :keys]]
        for index, (queries, keys, n) in enumerate(zip(q_lens, kv_lens, prefix, strict=True))
    ]
    check(results, leaves, *exact_packed(*exact, q_lens, kv_lens, rules, softmax_layout), exact)


@pytest.mark.parametrize(
    ("whole", "first", "second"),
    [
        # (sparse_mode, actual_seq_qlen, actual_seq_kvlen, pre_tockens, next_tockens), from the vendor's manual.
        ((3, [3, 7, 12, 16], [3, 9, 14, 18]), (7, [3, 5], [3, 9], 6, -2), (3, [2, 7, 11], [6, 11, 15])),
        ((2, [3, 8, 13, 17], [3, 7, 12, 16]), (2, [3, 5], [3, 7]), (8, [3, 8, 12], [4, 9, 13], 4, 1)),
    ],
)
def test_a_batch_that_is_cut_between_two_devices(whole, first, second):
    def run(q, k, mode, q_ends, k_ends, *band):
        arguments = None, None, TRIANGLE, SCALE, 1.0, *(band or (0, 0)), 0, None, q_ends, k_ends, mode
        return npu_fusion_attention(q, k, -k, 2, "TND", *arguments)[0]

    q, k = normal(whole[1][-1], 2, 8), normal(whole[2][-1], 2, 8)
    halves = run(q[:5], k[: first[2][-1]], *first), run(q[5:], k[3:], *second)
    torch.testing.assert_close(torch.cat(halves), run(q, k, *whole))


def alibi(heads, length):
    """Not linear in the distance, so that a bias which is off by a constant in each row would show."""
    distance = (torch.arange(length)[:, None] - torch.arange(length)).abs()
    return -torch.arange(1, heads + 1)[:, None, None] * distance.sqrt() / 4


@pytest.mark.parametrize("mode", [0, 2, 3])
def test_compressed_alibi(mode):
    leaves = [normal(1, 1030, heads, 8, seed=seed).requires_grad_() for seed, heads in enumerate([2, 1, 1])]
    exact, bias, causal = exact_leaves(*leaves), alibi(2, 1030), TRIANGLE[:1030, :1030]
    arguments = {"atten_mask": TRIANGLE if mode else causal, "scale": SCALE, "next_tockens": 0, "sparse_mode": mode}
    results = npu_fusion_attention(*(lay_out(x, "SBH") for x in leaves), 2, "SBH", bias[None, :, -1024:], **arguments)
    out, lse = oracle.attention(*(x[0] for x in exact), SCALE, causal, bias.double() * SCALE)
    check(results, leaves, lay_out(out[None], "SBH"), lse[None], exact)


@pytest.mark.parametrize("factors", [[1], [1, 2, 3, 4, 5]])
def test_compressed_alibi_of_packed_sequences(factors):
    lengths, ends = [5, 0, 17, 1], [5, 5, 22, 23, 0]
    leaves = [normal(25, heads, 8, seed=seed).requires_grad_() for seed, heads in enumerate([2, 1, 1])]
    exact = exact_leaves(*leaves)
    pse = torch.stack([alibi(2, 1024)[..., -17:] * factor for factor in factors])
    arguments = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "sparse_mode": 3}
    results = npu_fusion_attention(*leaves, 2, "TND", pse, None, TRIANGLE, SCALE, **arguments)
    rules = [
        (TRIANGLE[:n, :n], alibi(2, n).double() * SCALE * factors[b % len(factors)]) for b, n in enumerate(lengths)
    ]
    check(results, leaves, *exact_packed(*exact, lengths, lengths, rules), exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(dtype):
    q, k, v, pse = (normal(*shape, dtype=dtype) for shape in [(40, 4, 32), (50, 2, 32), (50, 2, 16), (1, 4, 40, 50)])
    pse = pse * 20
    tensors = (lay_out(x[None], "BNSD") for x in (q, k, v))
    results = npu_fusion_attention(*tensors, 4, "BNSD", pse, None, TRIANGLE, 0.17, sparse_mode=3)
    hidden = oracle.hidden_by_mode(3, 40, 50, 0, 0)
    out, lse = oracle.attention(q.double(), k.double(), v.double(), 0.17, hidden, pse[0].double() * 0.17)
    assert results[0].dtype == results[3].dtype == dtype
    check(results, [], lay_out(out[None], "BNSD"), lse[None], [])


@pytest.mark.parametrize("mode", range(7))
def test_without_a_mask_every_key_is_visible_and_the_scale_is_1(mode):
    q, k = normal(5, 2, 4), normal(7, 2, 4)
    out = npu_fusion_attention(q[None], k[None], k[None], 2, "BSND", pre_tockens=0, next_tockens=0, sparse_mode=mode)[0]
    assert_close(out[0], oracle.attention(q.double(), k.double(), k.double(), 1.0)[0])


def test_the_statistics_merge_as_ring_attention_merges_them():
    """Some rows see no key in one part, or in any of the first two."""
    q, k, v = (normal(1, 2, 12, 8, seed=seed).requires_grad_() for seed in range(3))
    causal, exact = TRIANGLE[:12, :12], exact_leaves(q, k, v)

    def part(keys):
        return npu_fusion_attention(q, k[:, :, keys], v[:, :, keys], 2, "BNSD", None, None, causal[:, keys], SCALE)[:3]

    out, row_max, row_sum = part(slice(8, 12))
    for new_out, new_max, new_sum in (part(slice(4, 8)), part(slice(0, 4))):
        top = torch.maximum(row_max, new_max)
        old, new = row_sum * (row_max - top).exp(), new_sum * (new_max - top).exp()
        row_max, row_sum = top, old + new
        out = out * (old / row_sum)[..., :1] + new_out * (new / row_sum)[..., :1]
    exact_out, exact_lse = oracle.attention(*(x[0].transpose(0, 1) for x in exact), SCALE, causal)
    check(
        (out, row_max, row_sum, q.new_empty(0), 0, 0, 0),
        [q, k, v],
        lay_out(exact_out[None], "BNSD"),
        exact_lse[None],
        exact,
    )


def test_dropout_keeps_weights_with_keep_prob_and_follows_the_seed():
    q, identity = torch.zeros(1, 1, 200, 64), torch.eye(64)[None, None]

    def weights(seed):
        torch.manual_seed(seed)
        return npu_fusion_attention(q, identity, identity, 1, "BNSD", keep_prob=0.75)[0]

    kept = weights(0) != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    torch.testing.assert_close(weights(0), kept / (64 * 0.75))
    assert not torch.equal(weights(1), weights(0))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("mode", [3, 4, 6])
def test_empty_inputs(batch, queries, keys, mode):
    q, k = torch.ones(batch, queries, 16), torch.ones(batch, keys, 8)
    results = npu_fusion_attention(
        q,
        k,
        k,
        2,
        "BSH",
        atten_mask=PREFIX_MASK if mode == 6 else TRIANGLE,
        next_tockens=0,
        prefix=[0] * batch,
        sparse_mode=mode,
    )
    assert torch.equal(results[0], torch.zeros_like(q))
    assert torch.equal(lse_of(results), torch.full((batch, 2, queries), LOWEST))


def test_it_compiles_into_one_graph():
    def call(q):
        lengths = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
        return npu_fusion_attention(q, q, q, 2, "TND", atten_mask=TRIANGLE, sparse_mode=3, **lengths)[:3]

    q = normal(5, 2, 8)
    assert all(map(torch.equal, torch.compile(call, backend="eager", fullgraph=True)(q), call(q)))


def test_an_expanded_mask_is_not_written_out(monkeypatch):
    masks = []
    monkeypatch.setattr(
        _call, "attend", lambda *x, attend=_call.attend, **o: masks.append(o["mask"]) or attend(*x, **o)
    )
    q = normal(3, 4, 9, 8)
    npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=TRIANGLE[:9, :9].expand(3, 4, 9, 9))
    assert masks[0].shape == (1, 1, 9, 9)


Q, K = torch.ones(2, 5, 4, 8), torch.ones(2, 7, 2, 8)
PACKED = {
    "query": Q[0],
    "key": K[0],
    "value": K[0],
    "input_layout": "TND",
    "actual_seq_qlen": [2, 5],
    "actual_seq_kvlen": [3, 7],
}
HIDDEN_SIZE = {"query": Q.flatten(2), "key": K.flatten(2), "value": K.flatten(2), "input_layout": "BSH"}
SQUARE = PACKED | {"actual_seq_kvlen": [2, 5], "pse": torch.ones(1, 4, 1024, 3)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"padding_mask": Q}, "padding_mask is given"),
        ({"dropout_mask": Q}, "dropout_mask is given"),
        ({"seed": 1}, "seed is given"),
        ({"offset": 1}, "offset is given"),
        ({"input_layout": "BNSD_BSND"}, "input_layout is 'BNSD_BSND'"),
        ({"input_layout": "BSH"}, r"query has shape \[2, 5, 4, 8\]; expected \[B, S, H\]"),
        ({"input_layout": "BNSD"}, "4 heads, as head_num says"),
        ({"head_num": 0}, "head_num is 0"),
        ({"key": K[:1], "value": K[:1]}, "key has B = 1; expected 2"),
        ({"key": K[..., :4]}, "key has D = 4; expected 8"),
        ({"value": K[:, :6]}, "value has S = 6; expected 7"),
        ({"value": K.half()}, "one type"),
        ({"key": torch.ones(2, 7, 3, 8), "value": torch.ones(2, 7, 3, 8)}, "multiple of the 3 of key"),
        (HIDDEN_SIZE | {"head_num": 3}, "3 heads, as head_num says"),
        (HIDDEN_SIZE | {"key": torch.ones(2, 7, 12)}, "multiple of query's D, 8"),
        ({"keep_prob": 0}, "keep_prob is 0"),
        ({"inner_precise": 4}, "inner_precise is 4"),
        ({"softmax_layout": "TND"}, "softmax_layout in BSND"),
        ({"sink": torch.ones(2)}, "sink has shape"),
        ({"sink": [1.0] * 4}, "sink is a list; expected a tensor"),
        ({"scale": None}, "scale is None; expected a number"),
        ({"sparse_mode": 7}, "sparse_mode in BSND is 7"),
        (PACKED | {"sparse_mode": 5}, "sparse_mode in TND is 5"),
        ({"atten_mask": torch.ones(5, 7)}, "atten_mask is torch.float32"),
        ({"atten_mask": TRIANGLE}, r"expected \[5, 7\] or .* in sparse_mode 0"),
        ({"atten_mask": TRIANGLE[:5, :7], "sparse_mode": 3}, "compressed mask of sparse_mode 3"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 6}, r"\[3072, 2048\]"),
        ({"atten_mask": ~TRIANGLE, "sparse_mode": 2}, "not the causal mask"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": -3}, "is empty"),
        ({"atten_mask": PREFIX_MASK, "sparse_mode": 6}, "prefix has 0 entries"),
        ({"atten_mask": PREFIX_MASK, "sparse_mode": 6, "prefix": [3, 8]}, r"prefix\[1\] is 8; expected 0 to 7"),
        (PACKED | {"atten_mask": TRIANGLE, "sparse_mode": 7, "pre_tockens": 3}, "at least the 4 keys"),
        ({"pse": torch.ones(2, 1, 5, 7)}, r"pse has shape \[2, 1, 5, 7\]; expected \[2 or 1, 4, 5 or 1, 7\]"),
        ({"pse": torch.ones(2, 4, 5, 7).int()}, "pse is torch.int32"),
        (PACKED | {"pse": torch.ones(1, 4, 3, 4)}, r"expected \[2 or 1, 4, 1024, 4\]"),
        (PACKED | {"pse": torch.ones(1, 4, 1024, 4), "atten_mask": TRIANGLE, "sparse_mode": 3}, "pse is compressed"),
        (SQUARE, "pse is compressed"),
        (SQUARE | {"atten_mask": torch.zeros(3, 3).bool(), "next_tockens": 0}, "that a compressed pse expects"),
        ({"actual_seq_qlen": [5, 10]}, "only with input_layout TND"),
        (PACKED | {"actual_seq_kvlen": None}, "actual_seq_kvlen is not given"),
        (PACKED | {"actual_seq_kvlen": [7]}, "has 1 entries; expected 2"),
        (PACKED | {"actual_seq_qlen": [3, 2]}, r"actual_seq_qlen\[1\] is 2; expected 3 to 5"),
        (PACKED | {"actual_seq_qlen": [3, 6]}, r"actual_seq_qlen\[1\] is 6; expected 3 to 5"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        npu_fusion_attention(**{"query": Q, "key": K, "value": K, "head_num": 4, "input_layout": "BSND"} | changes)
    assert isinstance(caught.value, RuntimeError)
