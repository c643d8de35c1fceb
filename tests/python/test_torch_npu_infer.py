"""npu_fused_infer_attention_score against the float64 oracle."""

import inspect
import math
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import torch_npu_oracle as oracle  # noqa: E402
from fourstroke.torch_npu import npu_fused_infer_attention_score as infer  # noqa: E402
from positional_oracle import assert_close, exact_leaves, normal  # noqa: E402
from torch_npu_oracle import TRIANGLE, UNLIMITED, draw_band, lay_out, padded  # noqa: E402

SCALE = 0.3
PAGE = 4
PADDED = ["BSH", "BSND", "BNSD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"]
PACKED = ["TND", "NTD", "TND_NTD", "NTD_TND"]
SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def draw_table(random, lengths):
    """Shuffled pages, three of which are unused. So is the table's last column, at least."""
    counts = [math.ceil(length / PAGE) for length in lengths]
    ids = random.sample(range(sum(counts) + 3), sum(counts))
    rows = [[ids.pop() for _ in range(count)] + [-1] * (max(counts) + 1 - count) for count in counts]
    return torch.tensor(rows, dtype=torch.int32), sum(counts) + 3


def pool_of(sequences, table, pages):
    pool = torch.full((pages, PAGE, *sequences[0].shape[1:]), math.nan)
    for row, x in zip(table, sequences, strict=True):
        tokens = torch.arange(len(x))
        pool[row[tokens // PAGE], tokens % PAGE] = x
    return pool


def test_the_parameters_are_those_of_the_vendors_schema():
    tensors = (
        "pse_shift atten_mask actual_seq_lengths actual_seq_lengths_kv dequant_scale1 quant_scale1 dequant_scale2 "
        "quant_scale2 quant_offset2 antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset "
        "value_antiquant_scale value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix "
        "value_shared_prefix actual_shared_prefix_len query_rope key_rope key_rope_antiquant_scale"
    )
    zeros = "num_key_value_heads sparse_mode inner_precise block_size "
    zeros += "antiquant_mode key_antiquant_mode value_antiquant_mode"
    others = {"num_heads": 1, "scale": 1.0, "pre_tokens": UNLIMITED, "next_tokens": UNLIMITED, "input_layout": "BSH"}
    found = inspect.getfullargspec(infer)
    assert found.args == ["query", "key", "value"]
    assert found.kwonlydefaults == dict.fromkeys(tensors.split()) | dict.fromkeys(zeros.split(), 0) | others | {
        "softmax_lse_flag": False
    }


@pytest.mark.parametrize("input_layout", PADDED + PACKED)
@SEEDED
@given(st.randoms(use_true_random=True))
def test_results_and_gradients(input_layout, random):
    """All padding is NaN: in the queries, the keys and the pages."""
    layout, out_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    packed, batch, kv_heads = "T" in layout, 1 if layout == "NSD" else random.randint(1, 3), random.randint(1, 2)
    heads, rows, columns = kv_heads * random.randint(1, 3), random.choice([1, 2, 7, 19]), random.randint(1, 21)
    paged, has_rope, ragged, trained = (random.random() < chance for chance in (0.4, 0.4, 0.7, 0.5))
    trained &= not paged
    decode = rows == 1 and not packed
    q_lens = [random.randint(0, rows) if ragged and not decode else rows for _ in range(batch)]
    kv_lens = [random.randint(0, columns) if ragged else columns for _ in range(batch)]
    mode, band = random.choice([0, 2, 3, 4] if packed else range(5)), draw_band(random)
    arguments = {"sparse_mode": mode, "pre_tokens": band[0], "next_tokens": band[1], "input_layout": input_layout}

    shapes = {"query": (rows, heads, 8), "key": (columns, kv_heads, 8), "value": (columns, kv_heads, 6)}
    if has_rope:
        shapes |= {"query_rope": (rows, heads, 4), "key_rope": (columns, kv_heads, 4)}
    inputs = {name: normal(batch, *shape, seed=len(name)) for name, shape in shapes.items()}
    capacity = columns
    if paged:
        table, pages = draw_table(random, kv_lens)
        arguments |= {"block_table": table, "block_size": PAGE}
        capacity, pool_layout = math.ceil(max(kv_lens) / PAGE) * PAGE, random.choice(["BSH", "BNSD"])
    spare = random.choice([0, 3])
    if not packed and random.random() < 0.4:
        inputs["pse_shift"] = normal(random.choice([1, batch]), heads, rows + spare, capacity + spare)
    leaves = [x.requires_grad_(trained) for x in inputs.values()]
    exact = dict(zip(inputs, exact_leaves(*leaves), strict=True))

    arguments["pse_shift"] = inputs.get("pse_shift")
    for name, (size, *_) in shapes.items():
        lengths = q_lens if "query" in name else kv_lens
        sequences = [x[:length] for x, length in zip(inputs[name], lengths, strict=True)]
        if paged and "query" not in name:
            arguments[name] = lay_out(pool_of(sequences, table, pages), pool_layout)
        elif packed:
            arguments[name] = lay_out(padded(torch.cat(sequences), sum(lengths) + spare, value=math.nan), layout)
        else:
            arguments[name] = lay_out(torch.stack([padded(x, size, value=math.nan) for x in sequences]), layout)
    if packed:
        arguments["actual_seq_lengths"] = list(accumulate(q_lens))
        arguments["actual_seq_lengths_kv"] = kv_lens if paged else list(accumulate(kv_lens))
    elif ragged or paged:
        arguments["actual_seq_lengths"] = [0] if decode else q_lens + [0] * spare
        arguments["actual_seq_lengths_kv"] = kv_lens[: 1 if len(set(kv_lens)) == 1 else batch]

    full = torch.zeros(batch, rows, capacity, dtype=torch.bool)
    if mode >= 2:
        arguments["atten_mask"] = TRIANGLE[(None,) * random.randint(0, 2)]
    elif mode == 1 or (not packed and random.random() < 0.7):
        full = normal(random.choice([1, batch]), rows + (0 if decode else spare), capacity + spare) > 0.5
        forms = [full, full[:, None], *([full[:, 0]] if decode else full if len(full) == 1 else [])]
        arguments["atten_mask"] = random.choice(forms).to(random.choice([torch.bool, torch.int8, torch.uint8]))
    if "atten_mask" not in arguments or (decode and not (has_rope and mode >= 2)):
        mode = 1
    out, lse = infer(**arguments, num_heads=heads, num_key_value_heads=kv_heads, scale=SCALE, softmax_lse_flag=True)

    parts = []
    for b, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        q, k = (torch.cat([x[b] for name, x in exact.items() if part in name], -1) for part in ("query", "key"))
        hidden = oracle.hidden_by_mode(mode, queries, keys, *band) | full[b % len(full), :queries, :keys]
        bias = 0 if (pse := exact.get("pse_shift")) is None else pse[b % len(pse), :, :queries, :keys]
        parts.append(oracle.attention(q[:queries], k[:keys], exact["value"][b, :keys], SCALE, hidden, bias))
    if packed:
        exact_out = padded(torch.cat([x for x, _ in parts]), sum(q_lens) + spare)
        exact_lse = padded(torch.cat([x.T for _, x in parts]), sum(q_lens) + spare, value=-math.inf)
    else:
        exact_out = torch.stack([padded(x, rows) for x, _ in parts])
        exact_lse = torch.stack([padded(x, rows, 1, -math.inf) for _, x in parts])
    exact_out, exact_lse = lay_out(exact_out, out_layout), exact_lse[..., None]
    assert out.is_contiguous() and lse.is_contiguous()
    oracle.assert_same_results(out, lse, leaves, exact_out, exact_lse, list(exact.values()), unseen=math.inf)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pool_layout", ["BSH", "BNSD"])
def test_mla_decode_as_serving_engines_call_it(dtype, pool_layout):
    """The latent cache is both key and value, and two sequences share a page."""
    q, q_rope = normal(2, 2, 16, 512, dtype=dtype), normal(2, 2, 16, 64, dtype=dtype)
    latent, k_rope = normal(5, 128, 1, 512, dtype=dtype), normal(5, 128, 1, 64, dtype=dtype)
    table, lengths, cache = torch.tensor([[3, 1], [3, 4]], dtype=torch.int32), [130, 200], lay_out(latent, pool_layout)
    out, lse = infer(
        q,
        cache,
        cache,
        query_rope=q_rope,
        key_rope=lay_out(k_rope, pool_layout),
        num_heads=16,
        num_key_value_heads=1,
        input_layout="BSND_NBSD",
        atten_mask=TRIANGLE,
        sparse_mode=3,
        scale=0.04,
        block_table=table,
        block_size=128,
        actual_seq_lengths_kv=torch.tensor(lengths),
    )
    assert (out.dtype, lse.dtype, lse.shape) == (dtype, torch.float32, (0,))
    queries, keys = torch.cat([q, q_rope], -1).double(), torch.cat([latent, k_rope], -1).double()[table].flatten(1, 2)
    exact = [
        oracle.attention(queries[b], keys[b, :n], keys[b, :n, :, :512], 0.04, oracle.hidden_by_mode(3, 2, n, 0, 0))[0]
        for b, n in enumerate(lengths)
    ]
    assert_close(out, lay_out(torch.stack(exact), "NBSD"))


def test_joining_the_rope_copies_only_the_keys_in_use(calls):
    q, cache = normal(2, 1, 4, 8), normal(100, PAGE, 8)
    shared = {"query_rope": q, "num_heads": 4, "num_key_value_heads": 1, "input_layout": "BSND"}
    table = torch.tensor([[70, 2, 50], [70, 9, 60]])
    infer(q, cache, cache, key_rope=cache, block_table=table, block_size=PAGE, actual_seq_lengths_kv=[5, 3], **shared)
    dense = cache.view(2, 200, 1, 8)
    infer(q, dense, dense, key_rope=dense, actual_seq_lengths_kv=[5, 3], **shared)
    assert [k.shape for _, k, _ in calls] == [(2, PAGE, 1, 16), (2, 5, 1, 16)]
    assert all(v.data_ptr() == k.data_ptr() for _, k, v in calls)


def test_key_and_value_that_share_memory_get_their_own_gradients():
    q, k = normal(1, 3, 8), normal(1, 5, 8)
    leaves = [k.detach().requires_grad_(), k.detach().requires_grad_()]
    exact = exact_leaves(*leaves)
    out, _ = infer(q, *leaves, query_rope=q, key_rope=k, scale=SCALE)
    keys = torch.cat([exact[0], k], -1)
    exact_out, _ = oracle.attention(*(x.transpose(0, 1) for x in (q.double().repeat(1, 1, 2), keys, exact[1])), SCALE)
    oracle.assert_same_gradients(out.square().sum(), leaves, exact_out.square().sum(), exact)


def test_decode_takes_a_full_mask_in_any_mode():
    q, k, mask = normal(2, 1, 8), normal(2, 9, 8), normal(2, 9) > 0
    assert torch.equal(infer(q, k, k, atten_mask=mask, sparse_mode=3)[0], infer(q, k, k, atten_mask=mask)[0])
    assert torch.equal(infer(q, k, k, sparse_mode=3)[0], infer(q, k, k)[0])


B, S, N, D = 3, PAGE, 2, 8
#: The mode, the documented shape of its scales, and that shape with the axes [B, S, N, D].
SCALES = [
    (0, (1,), lambda x: x),
    (0, (1, N, 1, D), lambda x: x.transpose(1, 2)),
    (0, (1, N, D), lambda x: x),
    (0, (1, N * D), lambda x: x.view(N, D)),
    (1, (1, B, S), lambda x: x.view(B, S, 1, 1)),
    (1, (B, S), lambda x: x.view(B, S, 1, 1)),
    (2, (N,), lambda x: x[:, None]),
    (3, (B, N, S), lambda x: x.transpose(1, 2)[..., None]),
    (4, (B, S), lambda x: x.view(B, S, 1, 1)),
    (5, (B, N, S), lambda x: x.transpose(1, 2)[..., None]),
]


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize(("key_form", "value_form"), [(form, form) for form in SCALES] + [(SCALES[2], SCALES[4])])
def test_antiquant(key_form, value_form, layout, with_offsets):
    q, lengths = normal(B, 2, 2 * N, D), [4, 1, 3]
    arguments = {"num_heads": 2 * N, "num_key_value_heads": N, "input_layout": layout, "actual_seq_lengths_kv": lengths}
    exact, separate = [], {}
    for seed, (name, (mode, shape, aligned)) in enumerate([("key", key_form), ("value", value_form)]):
        codes = (normal(B, S, N, D, seed=seed) * 30).to(torch.int8)
        dtype = torch.bfloat16 if mode in (0, 2) else torch.float32
        scale, offset = (normal(*shape, seed=seed).abs() / 40).to(dtype), (normal(*shape, seed=seed + 2) * 5).to(dtype)
        exact.append((codes.double() + aligned(offset) * with_offsets) * aligned(scale))
        arguments[name] = lay_out(codes, layout)
        separate |= {f"{name}_antiquant_scale": scale, f"{name}_antiquant_mode": mode}
        separate[f"{name}_antiquant_offset"] = offset if with_offsets else None
    order = [0, 1, 2]
    if mode >= 4 or (mode in (0, 2) and layout == "BSH"):
        order = [2, 0, 1]
        arguments |= {"block_table": torch.tensor(order)[:, None], "block_size": S}

    out, _ = infer(lay_out(q, layout), **arguments, **separate, scale=SCALE)
    parts = [
        oracle.attention(q[b].double(), *(x[order[b], :n] for x in exact), SCALE)[0] for b, n in enumerate(lengths)
    ]
    assert_close(out, lay_out(torch.stack(parts), layout))

    if key_form is value_form and mode < 2 and shape[0] == 1:
        joint = {
            f"antiquant_{part}": torch.cat([separate[f"{name}_antiquant_{part}"] for name in ("key", "value")])
            for part in ("scale", "offset")[: 1 + with_offsets]
        }
        assert torch.equal(infer(lay_out(q, layout), **arguments, **joint, antiquant_mode=mode, scale=SCALE)[0], out)
        ignored = {"antiquant_scale": torch.ones(2)}
        assert torch.equal(infer(lay_out(q, layout), **arguments, **separate, **ignored, scale=SCALE)[0], out)


@pytest.mark.parametrize("paged", [False, True])
def test_antiquant_of_packed_sequences(paged):
    q, codes, scales = normal(3, N, D), (normal(S, N, D) * 30).to(torch.int8), normal(2, N, D) / 40
    arguments = {"actual_seq_lengths": [3], "actual_seq_lengths_kv": [S], "input_layout": "TND", "num_heads": N}
    cache = lay_out(codes[None], "BNSD") if paged else codes
    if paged:
        arguments |= {"block_table": torch.tensor([[0]]), "block_size": S}
    out, _ = infer(q, cache, cache, antiquant_scale=scales, scale=SCALE, **arguments)
    assert_close(out, oracle.attention(q.double(), *(codes * x.double() for x in scales), SCALE)[0])


def test_it_compiles_into_one_graph():
    def call(q, k):
        lengths = {"actual_seq_lengths": [3, 2], "actual_seq_lengths_kv": [4, 5]}
        return infer(q, k, k, atten_mask=TRIANGLE, sparse_mode=3, num_heads=2, softmax_lse_flag=True, **lengths)

    q, k = normal(2, 3, 16), normal(2, 5, 16)
    assert all(map(torch.equal, torch.compile(call, backend="eager", fullgraph=True)(q, k), call(q, k)))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(batch, queries, keys):
    q, k = torch.ones(batch, queries, 16), torch.ones(batch, keys, 16)
    out, lse = infer(
        q, k, k, query_rope=q, key_rope=k, num_heads=2, atten_mask=TRIANGLE, sparse_mode=3, softmax_lse_flag=True
    )
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 2, queries, 1), math.inf))


Q, K, ONE = torch.ones(2, 5, 32), torch.ones(2, 7, 16), torch.ones(1)
TABLE = torch.tensor([[0], [1]], dtype=torch.int32)
PAGED = {"block_table": TABLE, "block_size": 7, "actual_seq_lengths_kv": [3, 7]}
ROPE = {"query_rope": Q, "key_rope": K}
INT8 = {"key": K.char(), "value": K.char()}
SCALED = INT8 | {"key_antiquant_scale": ONE, "value_antiquant_scale": ONE}
TND = {"query": Q.view(10, 4, 8), "key": K.view(14, 2, 8), "value": K.view(14, 2, 8), "input_layout": "TND"}
TND |= {"actual_seq_lengths": [5, 10], "actual_seq_lengths_kv": [7, 14]}
UNSUPPORTED = (
    "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 query_padding_size kv_padding_size "
    "key_shared_prefix value_shared_prefix actual_shared_prefix_len key_rope_antiquant_scale"
)


def call_with(changes):
    return infer(**{"query": Q, "key": K, "value": K, "num_heads": 4, "num_key_value_heads": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({name: ONE.long()}, f"{name} is given; .* does not support") for name in UNSUPPORTED.split()]
    + [
        ({"input_layout": "SBH"}, "input_layout is 'SBH'"),
        ({"sparse_mode": 9}, "sparse_mode is 9"),
        ({"inner_precise": -1}, "inner_precise is -1"),
        ({"num_heads": 0}, "num_heads is 0"),
        (TND | {"num_key_value_heads": 0}, "4 heads, as num_key_value_heads says"),
        ({"num_key_value_heads": 4}, "key has D = 4; expected 8"),
        ({"sparse_mode": 3}, "expected an atten_mask"),
        ({"sparse_mode": 3, "atten_mask": TRIANGLE[:5, :7]}, "compressed mask of sparse_mode 3"),
        ({"atten_mask": TRIANGLE[:5, :6]}, r"atten_mask has shape \[5, 6\]; .* at least 7"),
        ({"atten_mask": TRIANGLE[0]}, "atten_mask has shape"),
        ({"atten_mask": torch.ones(5, 7)}, "atten_mask is torch.float32"),
        ({"pse_shift": torch.ones(1, 1, 5, 7)}, r"pse_shift has shape .* \[2 or 1, 4, "),
        (TND | {"atten_mask": TRIANGLE}, "atten_mask is given; .* with a T axis"),
        (TND | {"pse_shift": Q}, "pse_shift is given"),
        (TND | {"actual_seq_lengths": None}, "actual_seq_lengths is not given"),
        ({"actual_seq_lengths": [5, 6]}, r"actual_seq_lengths\[1\] is 6; expected 0 to 5"),
        ({"actual_seq_lengths_kv": [-1]}, r"actual_seq_lengths_kv\[0\] is -1"),
        (
            {name: torch.ones(3, 5, 16) for name in ("key", "value")}
            | {"query": torch.ones(3, 5, 32), "actual_seq_lengths": [1, 1]},
            "has 2 entries",
        ),
        (PAGED | {"actual_seq_lengths_kv": None}, "expected actual_seq_lengths_kv with it"),
        (PAGED | {"actual_seq_lengths_kv": [8]}, "expected 0 to 7"),
        (PAGED | {"block_size": 0}, "block_size is 0"),
        (PAGED | {"block_size": 128}, "where block_size is 128"),
        (PAGED | {"block_table": TABLE[:1]}, "block_table has shape"),
        (PAGED | {"block_table": TABLE.float()}, "block_table is torch.float32"),
        (PAGED | {"key": torch.ones(2, 2, 1, 7, 16)}, "NZ format"),
        (PAGED | ROPE | {"block_table": TABLE - 1}, "names page -1"),
        (PAGED | ROPE | {"block_table": TABLE + 1}, "names page 2"),
        ({"query_rope": Q}, "only one of query_rope and key_rope"),
        (ROPE | {"query_rope": Q[:, :4]}, "query_rope has S = 4"),
        (ROPE | {"key_rope": K[..., :8]}, "key_rope has D = 4"),
        (ROPE | SCALED, "rope only with one float type"),
        (INT8, "key or value is int8; expected antiquant_scale"),
        (SCALED | {"query": Q.char()}, "query is int8"),
        (SCALED | {"key": K.short()}, "only int8 AntiQuant"),
        (SCALED | {"key": K[..., :2].int()}, "packs int4"),
        (SCALED | {"value_antiquant_scale": 0.5}, "value_antiquant_scale is a float; expected a tensor"),
        (PAGED | {"block_table": TABLE.tolist()}, "block_table is a list; expected a tensor"),
        ({"atten_mask": TRIANGLE.numpy()}, "atten_mask is a ndarray; expected a tensor"),
        ({"scale": None}, "scale is None; expected a number"),
        (SCALED | {"value_antiquant_scale": None}, "only one of key_antiquant_scale and value_antiquant_scale"),
        (SCALED | {"key_antiquant_offset": ONE}, "only one of key_antiquant_offset"),
        (INT8 | {"key_antiquant_offset": ONE, "value_antiquant_offset": ONE}, "expected key_antiquant_scale"),
        (INT8 | {"antiquant_offset": torch.ones(2)}, "expected antiquant_scale"),
        (INT8 | {"antiquant_scale": ONE}, "a first axis of 2"),
        (INT8 | {"antiquant_scale": torch.ones(2), "antiquant_mode": 2}, "antiquant_mode is 2"),
        (SCALED | {"key_antiquant_scale": torch.ones(8, 2)}, r"expected \[N, D\] = \[2, 8\] in mode 0"),
        (SCALED | {"value_antiquant_mode": 6}, "value_antiquant_mode is 6"),
        (SCALED | {"key_antiquant_mode": 4}, "expected a block_table"),
        (SCALED | PAGED | {"key_antiquant_mode": 1}, "does not support it with a block_table"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        call_with(changes)
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": [K]}, "key is a list"),
        (PAGED | {"key": [K]}, "key is a list"),
        ({"actual_seq_lengths": [1.5]}, "actual_seq_lengths is no list of integers"),
        ({"actual_seq_lengths": TABLE[0].to("meta")}, "actual_seq_lengths is a tensor on meta"),
        (PAGED | {"query": Q.clone().requires_grad_()}, "a call with block_table does not give"),
        (PAGED | ROPE | {"key_rope": K.clone().requires_grad_()}, "a call with block_table does not give"),
        (SCALED | {"query": Q.clone().requires_grad_()}, "quantized k or v does not give"),
    ],
)
def test_wrong_kinds_of_argument_and_missing_gradients_are_errors(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call_with(changes)
