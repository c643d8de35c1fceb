"""What score_mod and mask_mod may do: each function by itself, random programs, and all that is refused."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("torch.nn.attention.flex_attention")

import torch.nn.functional as F  # noqa: E402
from flex_oracle import assert_like_pytorch, qkv, uncompiled  # noqa: E402
from fourstroke.torch import flex_attention  # noqa: E402
from fourstroke.torch._flex import programs  # noqa: E402
from torch.nn.attention.flex_attention import create_block_mask  # noqa: E402


def evaluate(function, *tables):
    """With one key, a row's lse is its modified score. So this is function(*tables), computed by a program."""
    q, k = torch.zeros(1, 1, len(tables[0]), 1), torch.zeros(1, 1, 1, 1)
    return flex_attention(q, k, k, lambda s, b, h, i, j: function(*(x[i] for x in tables)), return_lse=True)[1][0, 0]


def assert_same_function(function, *tables):
    """Values and derivatives, where PyTorch's value is finite."""
    tables = [x[function(*tables).isfinite()] for x in tables]
    assert len(tables[0]) > 3
    ours, theirs = ([x.to(dtype).requires_grad_() for x in tables] for dtype in (torch.float32, torch.float64))
    results = evaluate(function, *ours), function(*theirs).double()
    torch.testing.assert_close(results[0].double(), results[1], rtol=2e-6, atol=2e-7)
    if results[1].requires_grad:
        gradients = (
            torch.autograd.grad(y.sum(), x, materialize_grads=True)
            for y, x in zip(results, (ours, theirs), strict=True)
        )
        torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6, equal_nan=True, check_dtype=False)


FLOATS = torch.cat([torch.arange(-12, 13) / 4, torch.tensor([-100, -30.3, -1e-3, 1e-5, 0.1, 0.9, 7.7, 25.1, 80])])
UNARY = """abs neg sign floor ceil trunc round frac sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p
    sin cos tan asin acos atan sinh cosh tanh erf sigmoid relu isnan isinf isfinite logical_not detach long bool"""
ACTIVATIONS = [F.softplus, F.gelu, F.silu, F.elu, F.leaky_relu, F.logsigmoid, F.relu, torch.special.expit]
OTHER_FORMS = [
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, beta=2),
    lambda x: x.clamp(-1, 2) + torch.clamp(x, min=0.5) + x.clamp_max(1) + x.clip(max=-2),
    lambda x: x.clamp(x / 2, torch.tensor(2.0)) + torch.tensor(3.0).where(x > 0, x),
    lambda x: x**2 + x**0 + x**3 / 2 + x**-2,
    lambda x: x**0.5 + x**1.5 + 1.1**x,
    lambda x: (2 - x) * (1 / x) + np.float32(3) * x + torch.tensor(2.0) / x - torch.tensor([1]),
    lambda x: x.masked_fill(x > 1, 3) + torch.where(x < 0, x, 2) + x.where(x > 0, torch.ones_like(x)),
    lambda x: (
        x.detach() * torch.as_tensor(x) + x.new_full((), 2) + torch.full_like(x, 3) + x.to(torch.int64).to(x.dtype)
    ),
    lambda x: torch.add(x, x, alpha=3) + torch.sub(1, x, alpha=2) + torch.ops.aten.tanh.default(x),
    lambda x: x + x.to(int) + x.to(bool) + x.long().to(float) / 2 + x.type("torch.LongTensor") + x.to("cpu"),
    lambda x: x * torch.full_like(x, 2.5, dtype=int) + x.type(torch.IntTensor) + x.type_as(torch.tensor(1)),
    lambda x: x * torch.no_grad()(lambda: x.tanh() * x)() + torch.no_grad()(x.clone)() * x.tanh(),
]


@pytest.mark.parametrize("function", [*map(operator.methodcaller, UNARY.split()), *ACTIVATIONS, *OTHER_FORMS])
def test_a_function_of_one_float(function):
    assert_same_function(function, FLOATS)


BINARY = [
    getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "mod", "lt", "le", "gt", "ge", "eq", "ne")
]
BINARY += [torch.maximum, torch.minimum, torch.max, torch.fmod, torch.logical_and, torch.logical_or, torch.logical_xor]
BINARY += [lambda a, b: torch.div(a, b, rounding_mode="trunc"), lambda a, b: torch.div(a, b, rounding_mode="floor")]


@pytest.mark.parametrize("function", [*BINARY, operator.pow, torch.atan2, lambda a, b: torch.lerp(a, b, 0.25)])
def test_a_function_of_two_floats(function):
    assert_same_function(function, *torch.cartesian_prod(*[torch.tensor([-7, -2, -0.75, 0.5, 1, 2, 3.25])] * 2).T)


INTEGRAL = [operator.floordiv, operator.and_, operator.or_, operator.xor, lambda a, b: ~a + abs(b) - (-a).sign()]
INTEGRAL += [lambda a, b: (a << b.abs() % 9) + (a >> b.abs()), lambda a, b: a // 8 + a % 4 + b // 3 + b % -5 + 7 // b]
INTEGRAL += [lambda a, b: a.clamp(-3, 3) ** b.clamp(-2, 12) + 2 ** b.abs().clamp(max=20) + (-1) ** a.abs()]
INTEGRAL += [lambda a, b: ((a > 0) + (b > 0)) * 2 + (~(a > b) & True) + ((a > 0) * (b > 0)).int()]


@pytest.mark.parametrize("function", BINARY + INTEGRAL)
def test_a_function_of_two_integers(function):
    a, b = torch.cartesian_prod(
        torch.tensor([-999, -8, -7, -1, 0, 1, 2, 64]), torch.tensor([-8, -3, -1, 1, 2, 7, 40])
    ).T
    torch.testing.assert_close(evaluate(function, a, b), function(a, b).float(), rtol=1e-7, atol=0)


def test_sums_of_indices_keep_their_values_when_they_are_regrouped():
    inputs = qkv(1, 2, 2, 9, 11)
    for first, second, third in itertools.product([operator.add, operator.sub], repeat=3):

        def score_mod(s, b, h, i, j, first=first, second=second, third=third):
            return s + (third(second(first(i, j), 2 * j), h) % 5 + third(3, second(first(j, i), 3 * i)) % 7) / 4

        torch.testing.assert_close(flex_attention(*inputs, score_mod), uncompiled(*inputs, score_mod)[0])


def test_exp_and_log_over_their_whole_range():
    x = torch.linspace(-103, 88.7, 3001)
    torch.testing.assert_close(evaluate(torch.exp, x).double(), x.double().exp(), rtol=2e-7, atol=2e-45)
    y = torch.cat([x.exp(), torch.linspace(0.5, 2, 1001)])
    torch.testing.assert_close(evaluate(torch.log, y).double(), y.double().log(), rtol=2e-7, atol=0)
    special = torch.tensor([-math.inf, -200, -1, 0, 200, math.inf, math.nan])
    for function in (torch.exp, torch.log, lambda x: x.maximum(torch.tensor(0)), lambda x: x.clamp(0, 1)):

        def finite(x, function=function):
            return torch.where(function(x).isnan(), 77, function(x).clamp(-9, 9))

        torch.testing.assert_close(evaluate(finite, special), finite(special))


def test_t5_s_buckets_are_pytorch_s():
    """Their borders lie where a quotient of logarithms is a whole number, and one branch takes log(0)."""

    def bucket(distance):
        far = 16 + (torch.log(distance.float() / 16) / math.log(128 / 16) * 16).to(torch.long)
        return torch.where(distance < 16, distance, torch.min(far, torch.full_like(far, 31)))

    assert evaluate(bucket, torch.arange(300)).tolist() == bucket(torch.arange(300)).tolist()


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "float8_e5m2", "bool", "int8", "uint8", "int16", "int32", "int64"]
)
def test_a_captured_tensor_of_any_type_and_strides(dtype):
    table = (torch.arange(120).reshape(2, 3, 4, 5) % 7).to(getattr(torch, dtype))
    for view in (table, table.transpose(1, 2), table[1:, :, 1:, ::2], table[:, :1].expand(2, 3, 4, 5)):

        def read(i, view=view):
            return view[-1, i % 3, -(i % 2) - 1, i % 3].float() + view[0][i % 2, 1:][i % 2][..., 2].float()

        assert evaluate(read, torch.arange(20)).tolist() == [read(i) for i in torch.arange(20)]


def test_a_row_of_a_table_can_be_unpacked():
    points = torch.arange(40).view(20, 2) % 7

    def read(i):
        x, y = points[i]
        return x * y + len(points[i]) + points[i].size(0)

    assert evaluate(read, torch.arange(20)).tolist() == [read(i) for i in torch.arange(20)]


def test_a_learned_table_may_also_be_read_without_its_gradient():
    def reads(table):
        view = table.T

        def score_mod(s, b, h, i, j):
            with torch.no_grad():
                frozen = view[h, j % 5]
            return s * frozen + view[h, i % 5] * (j % 2)

        return score_mod

    assert_like_pytorch(qkv(), reads, [torch.randn(5, 4)])


def test_a_function_may_be_undefined_for_the_pairs_that_the_mask_hides():
    inputs = [x.requires_grad_() for x in (*qkv(1, 2, 2), torch.rand(2))]
    causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, 70, 150, "cpu")
    outs = [
        flex_attention(*inputs[:3], lambda s, b, h, i, j, f=f: s * inputs[3][h] * f(i - j).log1p(), causal)
        for f in (lambda distance: distance, lambda distance: distance.clamp(min=0))
    ]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in outs))


def random_program(seed, tables):
    """A score_mod and a mask_mod. Only integers decide where they jump, so rounding changes no branch."""
    by_pair, by_head, scalar = tables
    documents = torch.arange(300) // (5 + seed)

    def build(rng, score, b, h, i, j):
        def integer(depth):
            if depth == 0:
                return rng.choice([b, h, i, j, i - j, documents[i], documents[j]])
            x, y, n = integer(depth - 1), integer(depth - 1), rng.randint(2, 9)
            return rng.choice([x + y, x - y, x * n, x // n, x % n, abs(x), x ^ y, x.minimum(y), x.clamp(-n, n)])

        def truth(depth):
            x, y = integer(depth), integer(1)
            if depth == 0:
                return rng.choice([x < y, x >= y, x == y, x % 3 != 0])
            return rng.choice([operator.and_, operator.or_, operator.xor])(truth(depth - 1), ~(x > y))

        def number(depth):
            if depth == 0:
                leaves = [score, score, scalar, by_head[h], by_pair[integer(1) % 11 - 5, integer(0) % 7]]
                return rng.choice([*leaves, (integer(1) % 16).to(score.dtype) / 8])
            x, y = number(depth - 1), number(depth - 1)
            arithmetic = [x + y, x - y, x * y.tanh(), x / (1 + y * y), torch.where(truth(1), x, y), x.maximum(y + 0.1)]
            return rng.choice(
                [*arithmetic, x.sin(), (1 + x * x).log(), (-x * x).exp(), x.sigmoid(), (2 + x * x).sqrt()]
            )

        return truth(2) | (j == 0) if score is None else score / 2 + number(3)

    return (lambda *x: build(random.Random(seed), *x)), (
        lambda b, h, i, j: build(random.Random(seed), None, b, h, i, j)
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    kv_heads, queries, keys = rng.choice([1, 2]), rng.choice([1, 3, 17, 45]), rng.choice([9, 70, 140])
    heads = kv_heads * rng.choice([1, 3])
    tables = torch.randn(11, 7), torch.randn(heads), torch.randn(())
    mask_mod = random_program(seed, tables)[1]
    block_mask = create_block_mask(mask_mod, 2, heads, queries, keys, "cpu", rng.choice([4, (16, 32), 128]))
    inputs = qkv(2, heads, kv_heads, queries, keys)
    assert_like_pytorch(inputs, lambda *own: random_program(seed, own)[0], tables, block_mask=block_mask)


@pytest.mark.parametrize(
    "score_mod, named",
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "cumsum"),
        (lambda s, b, h, i, j: s.add_(1), "add_"),
        (lambda s, b, h, i, j: s @ s, "matmul"),
        (lambda s, b, h, i, j: s + torch.rand(()), "rand"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), "rand_like"),
        (lambda s, b, h, i, j: s + torch.empty(()).uniform_(), "uniform_"),
        (lambda s, b, h, i, j: s * F.dropout(torch.ones(())), "dropout"),
        (lambda s, b, h, i, j: -s if s.is_cuda else s, "is_cuda"),
        (lambda s, b, h, i, j: s + np.ones(9)[h], "NumPy array"),
        (lambda s, b, h, i, j: s.to(complex), "complex"),
        (lambda s, b, h, i, j: s if i > j else -s, "Python bool"),
        (lambda s, b, h, i, j: math.exp(s), "Python float"),
        (lambda s, b, h, i, j: s + [1, 2][h], "Python int"),
        (lambda s, b, h, i, j: s + torch.ones(3), r"whole tensor of shape \[3\]"),
        (lambda s, b, h, i, j: s + torch.ones(9, 3)[h], r"whole tensor of shape \[3\]"),
        (lambda s, b, h, i, j: s + torch.ones(9)[h, i], "2 indices"),
        (lambda s, b, h, i, j: s + torch.ones(9)[s], "float as an index"),
        (lambda s, b, h, i, j: s + torch.ones(9, 2)[h, 2], "index 2"),
        (lambda s, b, h, i, j: s + i.to(torch.int8), "int8"),
        (lambda s, b, h, i, j: s + (i + 2**31), "more than 32 bits"),
        (lambda s, b, h, i, j: s + torch.full([9], 2**40)[h], "more than 32 bits"),
        (lambda s, b, h, i, j: s + i * j * 2**30, "overflows"),
        (lambda s, b, h, i, j: s + (i + (2**31 - 3)), "overflows"),
        (lambda s, b, h, i, j: s + (j << 30), "overflows"),
        (lambda s, b, h, i, j: s + (s * 1e20).long(), "overflows"),
        (lambda s, b, h, i, j: s + i // j, "by zero"),
        (lambda s, b, h, i, j: s.round(decimals=1), "calls round .*decimals"),
        (lambda s, b, h, i, j: None, "NoneType"),
    ],
)
def test_what_programs_do_not_have_is_refused_by_name(score_mod, named):
    with pytest.raises((ValueError, TypeError), match=named):
        flex_attention(*qkv(1, 2, 2, 5, 5), score_mod)


@pytest.mark.parametrize("queries", [2, 70])
def test_an_index_out_of_range_is_an_error_unless_its_pair_is_hidden(queries):
    inputs, table = qkv(1, 2, 2, queries, 90), torch.randn(8)
    for index, message in [
        (lambda h, i, j: torch.where((i == 1) & (j == 77), 8, 0), "index 8 at .* query 1 and key 77, .* size 8"),
        (lambda h, i, j: torch.where(j == 89, -9, -8), "index -9 at .* key 89"),
        (lambda h, i, j: h * 2**30, "index 1073741824 at sequence 0, head 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            flex_attention(*inputs, lambda s, b, h, i, j, index=index: s + table[index(h, i, j)])

    window = create_block_mask(lambda b, h, i, j: (j <= i) & (i < j + 8), None, None, queries, 90, "cpu")
    results = [
        flex_attention(*inputs, lambda s, b, h, i, j, place=place: s + table[place(i - j)], window)
        for place in (lambda distance: distance, lambda distance: distance.clamp(0, 7))
    ]
    assert torch.equal(*results)
    window.mask_mod = lambda b, h, i, j: table[j] > 0
    with pytest.raises(ValueError, match="mask_mod has index 8"):
        flex_attention(*inputs, block_mask=window)


def test_a_program_is_cached_and_sees_all_that_its_function_captures_anew():
    inputs, captured = qkv(1, 2, 2, 9, 9), {"table": torch.randn(9), "gain": 2.0}

    def check():
        table, gain = captured.values()
        out = flex_attention(*inputs, lambda s, b, h, i, j: s + captured["gain"] * captured["table"].tanh()[j])
        torch.testing.assert_close(out, F.scaled_dot_product_attention(*inputs, gain * table.tanh()[None]))

    check()
    misses = programs.program.cache_info().misses
    captured["table"].normal_()
    check()
    captured["table"] = torch.randn(9)
    check()
    assert programs.program.cache_info().misses == misses
    captured["gain"] = -1.0
    check()
