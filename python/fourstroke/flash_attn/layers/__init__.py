"""The part of flash_attn.layers that callers of the attention functions need."""
