"""loss = distillation_loss(x·Wᵀ + b of the student, x·Wᵀ + b of the teacher)."""

from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Namespace
from dloss.heads.objective import Objective
from dloss.ops import distillation


class Distillation(Objective):
    op, heads, by_token = distillation.OP, 2, (0, 3, 6)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        if arrays[6] is not None:
            self.kept = xp.reshape(arrays[6], (self.rows,)) != 0
        self.arrays = (self.kept,)
        self.settings = distillation.Options(
            self.work, "none", options.divergence, options.temperature
        )

    def reach(self) -> float:
        return 64 / self.options.temperature  # A KL's slope grows with the log-ratios.
