"""For the head's logits y and p = softmax(y): log p[label], H = −Σ p·log p, logsumexp(y), argmax y.

The last is counted from 1, so that an ignored token gives four zeros.
"""

from typing import Any

from dloss.core.operator import Arrays
from dloss.core.primitives import Array, Namespace
from dloss.heads.objective import Objective
from dloss.ops import softmax


class LogProbs(Objective):
    op, by_token, columns = softmax.OP, (0, 3), (4,)

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        self.arrays = self.read_labels(arrays[3], arrays[1].shape[0]), None, None
        self.settings = softmax.Options(self.work, options.logit_scale, options.softcap, True)
        self.valid = xp.stack([self.valid, *[xp.ones_like(self.valid)] * 3], axis=1)

    def losses(self, values: Array) -> Array:
        return values[:, :4]

    def upstream(self, g: Array) -> Array:
        return self.xp.concat([g, self.xp.zeros_like(g[:, :2])], axis=1)

    def reach(self) -> float:
        return 16 * self.options.logit_scale  # An entropy's slope is below log(classes).
