"""A softmax's statistics for each row, and the gradient of any function of them.

The linear and the sharded losses are built from these two kernels. Both read logits z as
y = cap·tanh(scale·z / cap), and take gap = top − y from the row's largest y.

statistics(z, labels, w, rows, scale, cap) fills the arrays of `Statistics` that are not None.
slopes(z, labels, w, rows, dz, scale, cap) takes `Slopes`, and writes to `dz`, which may be `z`:

    dz = dy/dz · (exp(−gap)·(level + tilt·gap) − floor·w), but dy/dz · own at the label.

Labels are int64. One outside the row matches nothing: it may lie in another shard. `w` has the
shape of `z` or is None, which stands for ones.
"""

from typing import NamedTuple

from dloss.ops.primitives import Array


class Statistics(NamedTuple):
    top: Array
    root: Array  # of Σ exp(−gap), without one largest term
    picked: Array  # y at the label, if that lies in the row
    moment: Array  # Σ exp(−gap)·gap
    spread: Array  # Σ w·gap
    argmax: Array


class Slopes(NamedTuple):
    top: Array
    own: Array
    level: Array
    tilt: Array
    floor: Array
