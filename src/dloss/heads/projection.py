"""A head's three matmuls on one chunk of tokens after another.

The linear losses, deferred logits, `linear_map` and the joiner all project through this.
"""

from collections.abc import Sequence
from typing import Any

from dloss.core.operator import Framework
from dloss.core.primitives import Array, Namespace, cast, device
from dloss.heads import chunks
from dloss.heads.linear import dtype_in, matrix
from dloss.heads.matmul import Matmul

ALL = slice(0, None)
_LARGEST = 2.0**14  # what the largest float16 gradient is scaled to: a quarter of its range
_PIECES = 32  # of a gradient that is unscaled before it is rounded


def loss_scale(xp: Namespace, g: Array, reach: Any = 1) -> Array:
    """A power of two that moves float16 gradients of the logits, which are at most `reach` times
    the upstream `g`, to the top of their range. Most would otherwise underflow."""
    largest = xp.max(xp.where(xp.isfinite(g), xp.abs(g), 0.0)) * reach
    power = xp.floor(xp.log2(_LARGEST / largest))
    return 2.0 ** xp.where(xp.abs(power) < 100, power, xp.where(power < 0, -100.0, 100.0))


class Projection:
    """`dw` and `db` sum the gradients of the weight and the bias, where those are wanted. Unless
    they hold something `already`, the first chunk overwrites them."""

    def __init__(
        self, framework: Framework, matmul: Matmul, head: chunks.Head, dw: Array = None,
        db: Array = None, already: bool = False,
    ) -> None:  # fmt: skip
        self.framework, self.xp, self.matmul, self.head = framework, framework.xp, matmul, head
        self.dw, self.db, self.already = dw, db, already
        xp, self.dtype = self.xp, dtype_in(self.xp, head.dtype)
        self.weight = matmul.operand(cast(xp, matrix(xp, head.weight), self.dtype))
        self.bias = None
        if head.bias is not None:  # It may be a single number.
            bias = cast(xp, head.bias, self.dtype).reshape(1, -1)
            self.bias = xp.broadcast_to(bias, (1, len(self.weight)))

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        """A training loop gets the same pages again. Fresh ones cost a narrow head a fifth more."""
        new = self.framework.new(self.weight, shape, dtype)
        return self.framework.new_gradient(new) if self.matmul.host else new

    def buffer(self, tokens: int, span: int = 0) -> Array:
        """For the logits of that many tokens: of all classes, or of a `span` of them."""
        columns = chunks.pitch(span) if span else self.head.columns
        return self.empty((tokens, columns), self.head.dtype)

    def begin(self, features: Array) -> None:
        """A chunk."""
        self.features = self.matmul.operand(cast(self.xp, features, self.dtype))

    def within(self, buffer: Array, classes: slice = ALL) -> Array:
        first, stop, _ = classes.indices(len(self.weight))
        return buffer[: len(self.features), : stop - first]

    def forward(self, buffer: Array, classes: slice = ALL) -> Array:
        """The chunk's logits, in the buffer."""
        logits = self.within(buffer, classes)
        bias = None if self.bias is None else self.bias[:, classes]
        self.matmul(self.features, self.weight[classes].T, logits, bias)
        return logits

    def backward(self, dz: Array, dx: Array, classes: slice = ALL, unscale: Array = None) -> None:
        """From the gradient of those logits. It writes the chunk's `dx`, or adds to it after the
        first classes. A `dw` that one chunk writes whole may be divided by `unscale` first."""
        if dx is not None:
            self.matmul(dz, self.weight[classes], dx, dx if classes.start else None)
        dw = None if self.dw is None else self.dw[classes]
        if dw is not None and unscale is not None:
            for cut in chunks.cuts(len(dw), len(dw) // _PIECES + 1):
                piece = self.framework.new(dw, dw[cut].shape, self.head.work)
                self.matmul(dz[:, cut].T, self.features, piece)
                piece /= unscale
                dw[cut] = piece
        elif dw is not None:
            self.matmul(dz.T, self.features, dw, dw if self.already else None)
        if self.db is not None:
            db, ones = (
                self.db[None, classes],
                self.xp.ones((1, len(dz)), dtype=dz.dtype, device=device(dz)),
            )
            self.matmul(ones, dz, db, db if self.already else None)
        self.already = self.already or classes.stop in (None, len(self.weight))
