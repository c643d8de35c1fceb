"""What the commands `simulate` and `plan --tune` do, for programs. All times are estimates from a model of the AI core."""

from fourstroke.ascend._simulation import simulate, tune

__all__ = ["simulate", "tune"]
