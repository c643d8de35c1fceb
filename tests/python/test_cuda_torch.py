"""The adapters on CUDA tensors.

Without a GPU they run on PyTorch's fake tensors, which object to mixed devices and to any wait for a value. With one,
they are also compared with the CPU.
"""

import concurrent.futures
import functools

import fourstroke as fs
import pytest

torch = pytest.importorskip("torch")

import fourstroke.torch  # noqa: E402
from fourstroke import flash_attn  # noqa: E402
from fourstroke.torch._operators import OPTIONS  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

UNAVAILABLE = {entry["name"]: entry["unavailable"] for entry in fs.info()["backends"]}["cuda"]
on_a_gpu = pytest.mark.skipif(bool(UNAVAILABLE) or not torch.cuda.is_available(), reason="needs a GPU")


def normal(device, *shape, dtype=torch.bfloat16):
    torch.manual_seed(sum(shape))
    return torch.randn(shape).to(dtype).to(device)


def qkv(device, queries=70, keys=200, dtype=torch.bfloat16):
    return [normal(device, 2, *shape, dtype=dtype) for shape in ((queries, 4, 64), (keys, 2, 64), (keys, 2, 32))]


def plain(device):
    return fs.attention(*qkv(device), causal=True, kv_lens=torch.arange(2, device=device) + 150)


def sdpa(device):
    q, k, v = (x.transpose(1, 2) for x in qkv(device, dtype=torch.float32))
    with torch.autocast(device, torch.bfloat16):
        return fourstroke.torch.scaled_dot_product_attention(q, k, v, normal(device, 70, 200) > 0, enable_gqa=True)


def varlen(device):
    starts = torch.arange(3, dtype=torch.int32, device=device)
    q, k, v = (x.flatten(0, 1) for x in qkv(device))
    return flash_attn.flash_attn_varlen_func(q, k, v, starts * 70, starts * 200, 70, 200, causal=True)


def kvcache(device):
    tables = normal(device, 256, 16)
    new = qkv(device, 3, 3)
    return flash_attn.flash_attn_with_kvcache(
        new[0], *qkv(device)[1:], *new[1:], tables.cos(), tables.sin(), cache_seqlens=90, causal=True
    )


def transformers_layer(device):
    hf = pytest.importorskip("transformers", minversion="5.27")
    import fourstroke.transformers  # noqa: F401

    mask = hf.AttentionMaskInterface()["fourstroke"](
        batch_size=2, q_length=70, kv_length=200, q_offset=9, device=device
    )
    assert mask.device.type == device
    return hf.AttentionInterface()["fourstroke"](None, *(x.transpose(1, 2) for x in qkv(device)), mask)[0]


CALLS = [plain, sdpa, varlen, kvcache, transformers_layer]


class Operators(TorchDispatchMode):
    """Notes the tensors that our operator is given."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.fourstroke.attention.default:
            named = zip(("q", "k", "v", *OPTIONS), args, strict=False)
            self.tensors = {name: value for name, value in named if isinstance(value, torch.Tensor)}
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this PyTorch cannot fake a CUDA tensor")
class TestOnFakeTensors:
    @pytest.mark.parametrize("call", CALLS)
    def test_everything_stays_on_the_device(self, call, monkeypatch):
        expected = call("cpu")
        monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        with FakeTensorMode(), Operators() as seen:
            out = call("cuda")
        assert (out.device.type, out.shape, out.dtype) == ("cuda", expected.shape, torch.bfloat16)
        assert {name for name, tensor in seen.tensors.items() if not tensor.is_cuda} == set()

    def test_gradients_are_refused_by_name(self):
        with FakeTensorMode():
            q, k, v = qkv("cuda")
            with pytest.raises(ValueError, match="requires a gradient, which a call with CUDA tensors does not give"):
                fs.attention(q, k.requires_grad_(), v)

    def test_patch_leaves_cuda_to_pytorch(self, calls):
        with fourstroke.torch.patch(), torch.inference_mode():
            kernels = torch._C._dispatch_dump_table("aten::scaled_dot_product_attention").splitlines()
            # In this mode, every device's calls pass through our kernel at BackendSelect.
            assert torch.nn.functional.scaled_dot_product_attention(*3 * [normal("meta", 1, 2, 8, 8)]).is_meta
        assert {line.partition(":")[0] for line in kernels if "_patch.py" in line} == {"BackendSelect", "AutogradCPU"}
        assert not calls


def merged_halves(device):
    q, k, v = qkv(device)
    halves = [fs.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(90), slice(90, None))]
    return fs.merge(*zip(*halves, strict=True))[0]


def written_pages(device):
    q, k, v = (x[0] for x in qkv(device))
    codes, scales = (
        torch.zeros(20, 16, 2, 64, dtype=torch.int8, device=device),
        torch.zeros(20, 16, 2, 1, device=device),
    )
    pools = fs.Quantized(codes, scales, format="int8", role="k", dtype="bfloat16"), v.new_zeros(20, 16, 2, 32)
    fs.write_kv(k, v, *pools, torch.arange(200, device=device) * 7 % 180)
    return fs.attention(q[None], *pools, block_table=torch.arange(20, device=device)[None], kv_lens=[180])


def on_a_new_thread(device):
    """Such a thread has no CUDA context."""
    arrays = qkv(device)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(fs.attention, *arrays).result()


@on_a_gpu
@pytest.mark.parametrize("call", [*CALLS, merged_halves, written_pages, on_a_new_thread])
def test_the_gpu_agrees_with_the_cpu(call):
    torch.testing.assert_close(call("cuda").cpu(), call("cpu"), atol=2**-7, rtol=2**-7)


@on_a_gpu
@pytest.mark.parametrize(("backend", "queries"), [("cuda", 1), ("cuda", 300), ("cuda:hopper", 300)])
def test_a_graph_follows_the_lengths_on_the_device(backend, queries):
    """A capture runs on a stream of its own, and fails on any wait for the device or work on the default stream."""
    if backend == "cuda:hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    lengths = torch.zeros(2, dtype=torch.int32, device="cuda")
    call = functools.partial(fs.attention, *qkv("cuda", queries, 4096), kv_lens=lengths, backend=backend)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    for new in ([4096, 77], [0, 1000]):
        lengths.copy_(torch.tensor(new))
        graph.replay()
        expected = fs.attention(*qkv("cpu", queries, 4096), kv_lens=new)
        torch.testing.assert_close(out.cpu(), expected, atol=2**-8, rtol=2**-7)


@on_a_gpu
def test_cupy_arrays_on_a_stream_of_their_own():
    cupy = pytest.importorskip("cupy")
    arrays = [x.numpy() for x in qkv("cpu", 1, 4096, torch.float16)]
    with cupy.cuda.Stream(non_blocking=True):
        out = fs.attention(*map(cupy.asarray, arrays), kv_lens=[4096, 77])
        assert isinstance(out, cupy.ndarray)
        torch.testing.assert_close(out.get(), fs.attention(*arrays, kv_lens=[4096, 77]), atol=2**-10, rtol=2**-9)
