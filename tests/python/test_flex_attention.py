"""flex_attention against PyTorch's: block masks, shapes, gradients, and the patch."""

import functools
import inspect
import math
import re
import subprocess
import sys
from pathlib import Path

import fourstroke as fs
import pytest

torch = pytest.importorskip("torch")
pytorch = pytest.importorskip("torch.nn.attention.flex_attention")

import fourstroke.torch  # noqa: E402
from flex_oracle import TOLERANCES, assert_like_pytorch, assert_near, qkv, uncompiled  # noqa: E402
from fourstroke import _calls  # noqa: E402
from fourstroke.torch import flex_attention  # noqa: E402
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, or_masks  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("calls"),
    pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)"),
]


def block_mask(mask_mod, queries=70, keys=150, batch=None, heads=None, size=32):
    return pytorch.create_block_mask(mask_mod, batch, heads, queries, keys, "cpu", size)


def causal(b, h, i, j):
    return j <= i + 40


def relative(table):
    return lambda s, b, h, i, j: 3 * (s / 3).tanh() + table[h, (i - j).clamp(-20, 20) + 20]


def test_the_signature_is_pytorch_s():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (flex_attention, pytorch.flex_attention))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("queries, keys", [(1, 2100), (5, 150), (70, 150), (300, 270)])
def test_both_mods_in_each_type_and_kernel(dtype, queries, keys):
    mask = block_mask(lambda b, h, i, j: (j % 97 <= i + 40 + h) | (j > 200 * b + 60), queries, keys, 2, 4)
    assert_like_pytorch(qkv(queries=queries, keys=keys), relative, [torch.randn(4, 41)], dtype, block_mask=mask)


def test_against_the_public_function_and_its_own_backward_pass(monkeypatch):
    monkeypatch.setattr(pytorch, "_validate_device", lambda *tensors: None)  # It refuses gradients on the CPU.
    options = {"block_mask": block_mask(causal), "scale": 0.4}
    assert_like_pytorch(qkv(), relative, [torch.randn(4, 41)], judge=pytorch.flex_attention, **options)


def test_the_recipes_of_the_manual_are_pytorch_s(monkeypatch):
    """Each of their calls is also made in float64, forward and backward, with the same functions."""

    def checked(q, k, v, score_mod=None, **options):
        monkeypatch.setattr(fourstroke.torch, "flex_attention", flex_attention)
        options.pop("enable_gqa", None)
        assert_like_pytorch((q, k, v), score_mod and (lambda: score_mod), **options)
        seen.append(score_mod)
        return flex_attention(q, k, v, score_mod, enable_gqa=True, **options)

    seen, names = [], {}
    page = (Path(__file__).parents[2] / "docs" / "programmable.md").read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
        names["flex_attention"] = checked
    assert len(seen) >= 5


def test_masks_that_are_joined_and_functions_that_are_absent():
    joined = or_masks(and_masks(causal, lambda b, h, i, j: j > i), lambda b, h, i, j: j < 3)
    for mask in (None, block_mask(joined), block_mask(pytorch.noop_mask)):
        assert_like_pytorch(qkv(), block_mask=mask)
    assert_like_pytorch(qkv(), lambda: lambda s, b, h, i, j: torch.where(causal(b, h, i, j), s, -math.inf))
    assert_like_pytorch(qkv(), lambda: lambda s, b, h, i, j: (i - j).abs() * -0.125 + 0 * s)


@pytest.mark.parametrize("size", [(7, 5), (32, 64)])
def test_mask_mod_applies_only_in_partial_blocks_as_in_pytorch_s_kernels(size):
    rows, columns = -(-70 // size[0]), -(-150 // size[1])
    state = torch.randint(3, (2, 1, rows, columns))
    state[..., 0] = 2
    lists = [pytorch._dense_to_ordered(state == kind) for kind in (1, 2)]
    mask = BlockMask.from_kv_blocks(*lists[0], *lists[1], size, lambda b, h, i, j: (i + j) % 3 == 0, (70, 150))
    mask.kv_indices[torch.arange(columns) >= mask.kv_num_blocks[..., None]] = -77

    def whole(b, h, i, j):
        own = state[b, 0, i // size[0], j // size[1]]
        return (own == 2) | ((own == 1) & mask.mask_mod(b, h, i, j))

    def judge(*arguments, **options):
        return uncompiled(*arguments, **options | {"block_mask": block_mask(whole, batch=2)})

    assert_like_pytorch(qkv(), block_mask=mask, judge=judge)


@pytest.mark.parametrize("queries", [2, 70])
def test_hidden_keys_and_empty_rows_leave_no_nan(queries):
    q, k, v = qkv(queries=queries)
    k[:, :, 5], v[:, :, 5], v[:, :, 9] = math.nan, math.nan, math.inf
    leaves = [x.requires_grad_() for x in (q, k, v, torch.rand(150) + 1)]
    mask = block_mask(lambda b, h, i, j: (i > 0) & (j != 5), queries)

    def score_mod(s, b, h, i, j):
        return torch.where(j == 9, -math.inf, s * leaves[3][j])

    out, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert (out[:, :, 0] == 0).all() and (aux.lse[:, :, 0] == -math.inf).all() and aux.max_scores is None
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_scores_far_from_zero_keep_their_gradients():
    assert_like_pytorch(qkv(), lambda: lambda s, b, h, i, j: s + 70 + (j == i), block_mask=block_mask(causal))


def test_one_set_of_keys_for_the_whole_batch():
    q, k, v = qkv()
    assert_like_pytorch((q, k[:1], v[:1]), block_mask=block_mask(lambda b, h, i, j: j % 2 == b, batch=2))


def test_tables_that_are_views_modules_or_as_large_as_the_scores():
    def through_views(table, gain):
        embedded = functools.partial(torch.nn.functional.embedding, weight=table.T)
        return lambda s, b, h, i, j: s * gain + embedded(j % 5)[h] * table.exp()[h][i % 5] + table[0, 0]

    def judge(q, k, v, score_mod, **options):
        """PyTorch cannot differentiate a chain of indices."""
        table, gain = (inspect.getclosurevars(score_mod).nonlocals[name] for name in ("table", "gain"))
        return uncompiled(
            q, k, v, lambda s, b, h, i, j: s * gain + table[h, j % 5] * table.exp()[h, i % 5] + table[0, 0]
        )

    assert_like_pytorch(qkv(), through_views, [torch.randn(4, 5), torch.tensor(0.7)], judge=judge)
    # Workers share the gradient of so large a table, and several of them add to each element.
    large = torch.randn(1100, 1000)
    assert_like_pytorch(qkv(), lambda table: lambda s, b, h, i, j: s + table[15 * i, 6 * j], [large])


@pytest.mark.parametrize("queries", [3, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offsets_that_rise_fall_or_stay_level_along_a_vector(queries, dtype):
    def reads(table):
        return lambda s, b, h, i, j: s + table[h, i - j + 127] - table[h, j - i + 63] + table[h, j // 32] * s

    table = torch.randn(2, 191).to(dtype)
    assert_like_pytorch(qkv(1, 2, 2, queries, 128), reads, [table], dtype)


def test_a_table_alone_may_learn_and_may_not_change_between_the_passes():
    table = torch.randn(4, 41, dtype=torch.bfloat16, requires_grad=True)
    flex_attention(*qkv(), relative(table), enable_gqa=True).square().sum().backward()
    assert table.grad.dtype is torch.bfloat16 and table.grad.abs().min() > 0
    out = flex_attention(*qkv(), relative(table), enable_gqa=True)
    table.detach().zero_()
    with pytest.raises(RuntimeError, match="modified"):
        out.sum().backward()


def test_a_second_derivative_is_an_error():
    q, k, v = qkv(kv_heads=4)
    (dq,) = torch.autograd.grad(flex_attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dq + q).sum().backward()


def test_any_number_of_threads_gives_the_same():
    inputs, before = [x.requires_grad_() for x in (*qkv(1, 2, 1, 600, 600), torch.randn(2, 41))], fs.get_num_threads()
    mask, results = block_mask(causal, 600, 600), []
    try:
        for threads in (1, 5):
            fs.set_num_threads(threads)
            out = flex_attention(*inputs[:3], relative(inputs[3]), mask, enable_gqa=True)
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    finally:
        fs.set_num_threads(before)
    assert all(map(torch.equal, results[0][:4], results[1][:4]))
    torch.testing.assert_close(results[0][4], results[1][4], rtol=2e-7, atol=0)


def test_strides_autocast_and_no_tokens():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(kv_heads=4))
    assert flex_attention(q, k, v).transpose(1, 2).is_contiguous()
    with torch.autocast("cpu"):
        assert flex_attention(q, k, v).dtype is torch.bfloat16
    assert flex_attention(q[:, :, :0], k, v, relative(torch.ones(4, 41))).shape == (2, 4, 0, 24)
    assert (flex_attention(q, k[:, :, :0], v[:, :, :0], relative(torch.ones(4, 41))) == 0).all()


def test_bad_input_is_named():
    q, k, v = qkv(kv_heads=4)
    beyond = block_mask(causal)
    beyond.kv_indices[0, 0, 0, 0] = 5
    integral = block_mask(causal)
    integral.mask_mod = lambda b, h, i, j: i - j
    for message, call in {
        "enable_gqa": lambda: flex_attention(*qkv()),
        "query has shape": lambda: flex_attention(q[0], k, v),
        "float64": lambda: flex_attention(q.double(), k.double(), v.double()),
        "batch size 1": lambda: flex_attention(q, k[:1], v[:1]),
        r"lengths \(70, 151\)": lambda: flex_attention(q, k, v, block_mask=block_mask(causal, keys=151)),
        "broadcast": lambda: flex_attention(q, k, v, block_mask=block_mask(causal, heads=3)),
        "key block 5": lambda: flex_attention(q, k, v, block_mask=beyond),
        "returns int": lambda: flex_attention(q, k, v, block_mask=integral),
        "expected a BlockMask": lambda: flex_attention(q, k, v, block_mask=torch.ones(70, 150)),
        "max_scores": lambda: flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True)),
        "both given": lambda: flex_attention(q, k, v, return_lse=True, return_aux=AuxRequest()),
        "torch.func": lambda: torch.vmap(flex_attention)(q[None], k[None], v[None]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_patch_reaches_the_function_by_any_name_and_compiled():
    inputs, table, mask = qkv(kv_heads=4), torch.randn(4, 41, requires_grad=True), block_mask(causal)
    imported, code, signature = (
        pytorch.flex_attention,
        pytorch.flex_attention.__code__,
        inspect.signature(flex_attention),
    )
    expected = flex_attention(*inputs, relative(table), mask)

    def layer(q, k, v):
        return imported(q + 0, k, v, relative(table), block_mask=mask) + 0

    with _calls.listen() as tally, fourstroke.torch.patch():
        assert inspect.signature(imported).parameters.keys() == signature.parameters.keys()
        results = [f(*inputs, relative(table), mask) for f in (imported, torch.compile(imported, backend="eager"))]
        results += [
            imported(
                **dict(zip(("query", "key", "value"), inputs, strict=True)), score_mod=relative(table), block_mask=mask
            )
        ]
        results += [torch.compile(layer, backend="aot_eager")(*inputs)]
    assert tally.taken == 4 and not tally.left and imported.__code__ is code
    assert all(torch.equal(out, expected) and out.requires_grad for out in results)


def test_the_patch_leaves_to_pytorch_what_we_do_not_take():
    inputs = qkv(1, 1, 1, 8, 8)

    def unknown(s, b, h, i, j):
        return torch.lgamma(s.abs() + 1)

    with _calls.listen() as tally, fourstroke.torch.patch():
        with pytest.warns(UserWarning, match="Fourstroke does not take .*lgamma"):
            assert_near(pytorch.flex_attention(*inputs, unknown), uncompiled(*inputs, unknown)[0], 1e-5)
        whole = torch.compile(lambda *x: pytorch.flex_attention(*x), backend="eager", fullgraph=True)
        assert_near(whole(*inputs), uncompiled(*inputs)[0], 1e-5)
    assert tally.taken == 0 and len(tally.left) == 2


def test_exec_routes_a_program_that_imports_the_function_later(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "assert 'torch.nn.attention.flex_attention' not in sys.modules\n"
        "from torch.nn.attention.flex_attention import flex_attention\n"
        "q = torch.randn(1, 1, 8, 8, requires_grad=True)\n"
        "flex_attention(q, q, q, lambda s, b, h, i, j: s + i - j).sum().backward()\n"
    )
    done = subprocess.run([sys.executable, "-m", "fourstroke", "exec", script], capture_output=True, text=True)
    assert done.returncode == 0 and "took 1 attention calls, and left 0" in done.stderr, done.stderr
