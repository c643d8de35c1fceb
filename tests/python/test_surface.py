"""The public names and their parameters. Once released each has to stay, so a change here is a decision."""

import importlib
import inspect
import pkgutil

import fourstroke as fs
import pytest

OPTIONS = (
    "layout causal q_offset window keep_first chunk mask softcap alibi_slopes sinks kv_starts cu_seqlens_q block_mask "
    "block_size indices out_format backend precision kv_lens cu_seqlens_k block_table scale dropout_p seed "
    "q_rope k_rope"
)
SURFACE = {
    "fourstroke": {
        "attention": f"q k v * out return_lse {OPTIONS}",
        "key_mass": "q k **",
        "merge": "outs lses * layout",
        "plan": "q k v * target overrides **",
        "Plan": None,
        "Plan.report": "self",
        "Plan.run": "self q k v * out return_lse **",
        "Plan.to_dict": "self",
        "plan_backward": "q k v * out mask_gradient **",
        "BackwardPlan": None,
        "BackwardPlan.run": "self q k v out lse d_out * d_lse **",
        "BackwardPlan.to_dict": "self",
        "write_kv": "k v k_pool v_pool slots * layout",
        "mla_attention": "q_nope q_rope latent_cache w_uk w_uv * scale form out return_lse **",
        "quantize": "x format * role layout granularity symmetric scale_rule",
        "Quantized": "data scales * format role layout zero_points dtype head_dim",
        "Quantized.dequantize": "self",
        "Quantized.nbytes": None,
        "KVCache": "* pages kv_heads head_dim page_size v_head_dim dtype latent k_format v_format symmetric scale_rule",
        "KVCache.add_sequence": "self",
        "KVCache.append": "self sequences k v * layout cu_seqlens rotary",
        "KVCache.attend": "self sequences q * rotary share_prefix out return_lse **",
        "KVCache.attend_mla": (
            "self sequences q_nope q_rope w_uk w_uv * scale form rotary share_prefix out return_lse **"
        ),
        "KVCache.fork": "self sequence",
        "KVCache.free": "self sequence",
        "KVCache.length": "self sequence",
        "KVCache.load": "path",
        "KVCache.pages": "self sequence",
        "KVCache.save": "self path",
        "KVCache.truncate": "self sequence length",
        **dict.fromkeys(["KVCache.free_pages", "KVCache.keys", "KVCache.values", "KVCache.nbytes"]),
        "Rotary": "cos sin interleaved",
        "get_num_threads": "",
        "set_num_threads": "n",
        "info": "",
        "get_include": "",
        "get_library_path": "",
    },
    "fourstroke.ascend": {
        "simulate": "q k v * target overrides values timeline **",
        "tune": "q k v * target overrides **",
    },
    "fourstroke.torch": {
        "flex_attention": (
            "query key value score_mod block_mask scale enable_gqa return_lse kernel_options * return_aux"
        ),
        "patch": "",
        "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal * scale enable_gqa",
        "varlen_attn": None,  # test_varlen.py compares its parameters with PyTorch's.
    },
    "fourstroke.transformers": {"Cache": "config * k_format v_format", "Cache.nbytes": None, "unpad": "model"},
    "fourstroke.distributed": {
        "ring_attention": "q k v * group zigzag layout scale causal window softcap alibi_slopes return_lse",
        "shard": "x dim * group zigzag",
        "unshard": "x dim * group zigzag",
    },
    # flash-attn decides these parameters, and test_flash_attn.py passes them by position.
    "fourstroke.flash_attn": dict.fromkeys(
        [f"flash_attn{form}{packing}_func" for form in ("", "_varlen") for packing in ("", "_kvpacked", "_qkvpacked")]
        + ["flash_attn_with_kvcache", "install"]
    ),
    # torch_npu decides these, and test_torch_npu_*.py compare them with its schemas.
    "fourstroke.torch_npu": dict.fromkeys(["npu_fusion_attention", "npu_fused_infer_attention_score"]),
}


def parameters(function):
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        names.append("**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name)
    return " ".join(names)


def public_things(module):
    for name in module.__all__:
        yield name, (thing := getattr(module, name))
        for part, member in vars(thing).items() if inspect.isclass(thing) else ():
            if not part.startswith("_") and (inspect.isfunction(member) or isinstance(member, property | classmethod)):
                yield f"{name}.{part}", getattr(thing, part)


@pytest.mark.parametrize("name", SURFACE)
def test_a_module_offers_exactly_these(name):
    if name != "fourstroke":
        pytest.importorskip("transformers" if name.endswith("transformers") else "torch")
    module, expected = importlib.import_module(name), SURFACE[name]
    found = {key: None if expected.get(key) is None else parameters(thing) for key, thing in public_things(module)}
    assert found == expected
    strays = {key for key, thing in vars(module).items() if not key.startswith("_") and not inspect.ismodule(thing)}
    assert strays == set(module.__all__)


def test_every_other_module_is_private():
    public = {f"fourstroke.{found.name}" for found in pkgutil.iter_modules(fs.__path__) if found.name[0] != "_"}
    assert public | {"fourstroke"} == SURFACE.keys()
