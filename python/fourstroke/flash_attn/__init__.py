"""The functions of flash-attn 2, with its argument order and conventions."""

from fourstroke.flash_attn.flash_attn_interface import *  # noqa: F403
from fourstroke.flash_attn.flash_attn_interface import __all__ as __all__
