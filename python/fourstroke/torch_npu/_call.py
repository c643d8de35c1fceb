"""The one place from which both operators call attention()."""

from typing import Any

import torch
from torch import Tensor

from fourstroke._attention import attention
from fourstroke.torch._errors import InvalidArguments


def attend(q: Tensor, k: Any, v: Any, **options: Any) -> Any:
    """attention(), also with q_rope and k_rope on devices whose kernels do not take those."""
    if "q_rope" in options and q.device.type != "npu":
        q, k_rope = torch.cat([q, options.pop("q_rope")], -1), options.pop("k_rope")
        v_is_k = v.is_set_to(k) and not (k.requires_grad or v.requires_grad)
        in_use = _keep_keys_in_use(k, options)
        k = torch.cat([k[in_use], k_rope[in_use]], -1)
        v = k[..., : v.shape[-1]] if v_is_k else v[in_use]
    return attention(q, k, v, **options)


def _keep_keys_in_use(k: Tensor, options: dict[str, Any]) -> Any:
    """An index that leaves out the unused part of a cache. Changes the options to fit what it selects."""
    if "block_table" in options:
        table = options["block_table"]
        first_keys = torch.arange(table.shape[1], device=table.device) * k.shape[1]
        used = first_keys < torch.tensor(options["kv_lens"], device=table.device)[:, None]
        pages, new_ids = table[used].unique(return_inverse=True)
        if strays := pages[(pages < 0) | (pages >= len(k))].tolist():
            raise InvalidArguments(f"block_table names page {strays[0]}; expected 0 to {len(k) - 1}")
        options["block_table"] = new_ids.new_zeros(table.shape).masked_scatter_(used, new_ids)
        return pages
    if "kv_lens" in options:
        keys = slice(max(options["kv_lens"]))
        if options.get("mask") is not None:
            options["mask"] = options["mask"][..., keys]
        return slice(None), keys
    return ...
