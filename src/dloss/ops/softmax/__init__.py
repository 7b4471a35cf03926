"""A softmax's statistics for each row, and the gradient of any function of them.

The linear and the sharded losses are built from these two kernels. Both read logits z as
y = cap·tanh(scale·z / cap), and take gap = top − y from the row's largest y.

statistics(z, labels, w, rows, transform, lowest) fills the arrays of `Statistics` that are not
None. No top is below `lowest`, so a shard whose classes are all masked can sum to nothing.

slopes(z, labels, w, rows, dz, transform) takes `Slopes`, and writes to `dz`, which may be `z`:

    dz = dy/dz · (exp(−gap)·(level + tilt·gap) − floor·w), but dy/dz · own at the label.

A label outside the row matches nothing: it may lie in another shard. `w` holds a weight for each
class, or is None for ones. On the CPU, a Host comes before the other arguments.
"""

from typing import NamedTuple

from dloss.core.primitives import Array


class Transform(NamedTuple):
    scale: float
    cap: float | None

    def constants(self) -> tuple[float, float | None]:
        """What z is multiplied by, for y or for tanh's exponential; and the cap."""
        return self.scale if self.cap is None else 2 * self.scale / self.cap, self.cap


class Statistics(NamedTuple):
    top: Array
    root: Array  # of Σ exp(−gap), without one largest term
    picked: Array  # y at the label, or 0 if that lies outside the row
    moment: Array  # Σ exp(−gap)·gap
    spread: Array  # Σ w·gap
    argmax: Array


class Slopes(NamedTuple):
    kept: Array  # Where it is false, the row's gradient is 0.
    top: Array
    own: Array
    level: Array
    tilt: Array  # or None for 0
    floor: Array  # likewise
