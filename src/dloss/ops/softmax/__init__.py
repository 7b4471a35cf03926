"""What each row's softmax says of a label, and of all the classes. The linear losses build on it.

It reads logits z [N, C] as y = cap·tanh(scale·z / cap). With p = softmax(y), its value holds the
`Columns` of each row. A label outside the row matches nothing: it may lie in another shard. The
weights w are [N, C] or [1, C], or None for ones. A row that the mask drops gives zeros.
"""

import math
from typing import Any, NamedTuple

from dloss.core.operator import Arrays, Operator, Result
from dloss.ops.softmax import formula
from dloss.ops.softmax.formula import Columns


class Options(NamedTuple):
    dtype: str  # float32 or float64
    logit_scale: float
    softcap: float | None
    entropy: bool = False  # Without it, the entropy and the argmax are left 0.
    surprise: bool = False  # likewise
    lowest: float = -math.inf  # the least top, so that a shard of masked classes sums to nothing


class Statistics(NamedTuple):
    """What the kernels save of each row, with gap = top − y."""

    top: Any  # the largest y
    root: Any  # of Σ exp(−gap), without one largest term
    moment: Any  # Σ exp(−gap)·gap
    mass: Any  # Σ w

    def needed(self, options: Options) -> "Statistics":
        moment = self.moment if options.entropy else None
        return Statistics(self.top, self.root, moment, self.mass if options.surprise else None)


def results(arrays: Arrays, options: Options) -> list[Result]:
    rows = arrays[0].shape[0]
    statistics = [Result((rows,), options.dtype)] * len(Statistics._fields)
    return [Result((rows, len(Columns._fields)), options.dtype), *statistics]


def upstreams(g: Columns, options: Options) -> tuple[Any, ...]:
    """Those of a gradient's columns that the backward kernels take."""
    entropy = g.entropy if options.entropy else None
    return g.log_prob, entropy, g.log_sum_exp, g.square, g.surprise if options.surprise else None


OP = Operator(
    "softmax_statistics", __name__, ("input", "target", "weight", "mask"), Options, results, formula
)
