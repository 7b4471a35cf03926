"""loss = distillation_loss(the student's logits, the teacher's), each with its scale and cap."""

from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Namespace
from dloss.heads.transformed import Transformed
from dloss.ops import distillation


class Distillation(Transformed):
    op, heads, by_token = distillation.OP, 2, (0, 3, 6)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        if arrays[6] is not None:
            self.kept = xp.reshape(arrays[6], (self.rows,)) != 0
        self.arrays = (self.kept,)
        self.transform(options.student_logit_scale, options.student_softcap, 7)
        self.transform(options.teacher_logit_scale, options.teacher_softcap, 8)
        self.settings = distillation.Options(
            self.work, "none", options.divergence, options.temperature, options.beta
        )

    def reach(self) -> Any:
        """A KL's slope grows with the log-ratios."""
        return 64 * (1 + self.steepest()) / self.options.temperature
