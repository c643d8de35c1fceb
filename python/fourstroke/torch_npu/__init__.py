"""The two attention operators of Ascend's torch_npu, with its signatures and meanings, on NPU and CPU tensors."""

from fourstroke.torch_npu._fusion_attention import npu_fusion_attention
from fourstroke.torch_npu._infer_attention import npu_fused_infer_attention_score

__all__ = ["npu_fused_infer_attention_score", "npu_fusion_attention"]
