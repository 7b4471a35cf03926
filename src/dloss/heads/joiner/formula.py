"""The joint tensor all at once, and the transducer's formula on it."""

import functools
from collections.abc import Callable
from typing import Any

from dloss.core.primitives import Array, Namespace, arange, total
from dloss.heads.linear import matrix
from dloss.ops import lattice
from dloss.ops.lattice.samples import TRANSDUCER


def settings(options: Any) -> lattice.Options:
    return lattice.Options(options.dtype, options.reduction, TRANSDUCER, options.blank, True)


def _joined(
    xp: Namespace, encoder: Array, predictor: Array, weight: Array, bias: Array, targets: Array,
    frames: Array, lengths: Array, options: Any,
) -> tuple[Array, tuple[Any, ...]]:  # fmt: skip
    """The activations, and the transducer's arguments. The padding may hold anything."""
    t, u = (arange(xp, a.shape[1], a)[None, :, None] for a in (encoder, predictor))
    encoder = xp.where(t < frames[:, None, None], encoder, 0.0)
    predictor = xp.where(u <= lengths[:, None, None], predictor, 0.0)
    sums = encoder[:, :, None] + predictor[:, None]
    hidden = xp.tanh(sums) if options.activation == "tanh" else xp.where(sums <= 0, 0.0, sums)
    logits = hidden @ weight.T if bias is None else hidden @ weight.T + bias
    return hidden, (logits, targets, frames, lengths, None, settings(options))


def forward(xp: Namespace, *arguments: Any) -> Array:
    return lattice.formula.forward(xp, *_joined(xp, *arguments)[1])


def backward(xp: Namespace, g: Array, *arguments: Any) -> tuple[Callable[[], Array], ...]:
    weight, options = arguments[2], arguments[-1]
    hidden, inner = _joined(xp, *arguments)
    dz = lattice.formula.backward(xp, g, *inner)[0]()

    @functools.cache
    def by_sum() -> Array:
        if options.activation == "tanh":
            return (dz @ weight) * (1 - hidden * hidden)
        return xp.where(hidden <= 0, 0.0, dz @ weight)

    return (
        lambda: total(xp, by_sum(), 2),
        lambda: total(xp, by_sum(), 1),
        lambda: matrix(xp, dz).T @ matrix(xp, hidden),
        lambda: total(xp, matrix(xp, dz), 0),
    )
