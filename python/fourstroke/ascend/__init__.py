"""What the commands `simulate` and `plan --tune` do, for programs. All times are estimates from a model."""

from fourstroke.ascend._simulation import simulate, tune

__all__ = ["simulate", "tune"]
