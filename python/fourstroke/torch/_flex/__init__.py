"""FlexAttention: traces score_mod and mask_mod into programs, which the kernels run on each tile."""
