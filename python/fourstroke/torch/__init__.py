"""Drop-ins for PyTorch's attention functions."""

from fourstroke.torch._flex.attention import flex_attention
from fourstroke.torch._patch import patch
from fourstroke.torch._sdpa import scaled_dot_product_attention
from fourstroke.torch._varlen import varlen_attn

__all__ = ["flex_attention", "patch", "scaled_dot_product_attention", "varlen_attn"]
