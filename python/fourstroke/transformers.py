"""Importing this module registers attn_implementation="fourstroke" with Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from fourstroke import _hf_attention, _hf_mask

__all__: list[str] = []

AttentionInterface.register("fourstroke", _hf_attention.attention_forward)
AttentionMaskInterface.register("fourstroke", _hf_mask.make_mask)
