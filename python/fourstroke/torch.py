"""A drop-in for PyTorch's scaled_dot_product_attention."""

from fourstroke._patch import patch
from fourstroke._sdpa import scaled_dot_product_attention

__all__ = ["patch", "scaled_dot_product_attention"]
