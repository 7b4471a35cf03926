"""The speech losses on NumPy arrays. docs/speech.md defines them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dloss.heads import joiner, matmul
from dloss.numpy.bridge import Bound, as_array, as_floats, operator
from dloss.ops import lattice

_JOINER = joiner.operator(matmul.choose)


def _integers(**arrays: ArrayLike) -> tuple[Any, Any, Any]:
    """The targets and both lengths. NumPy takes an empty list for floats."""
    found = [as_array(name, a) for name, a in arrays.items()]
    targets, frames, lengths = (a if a is None or a.size else a.astype(np.int64) for a in found)
    return targets, frames, lengths


@operator
def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Bound:
    """−log Σ exp(a path's scores), over the paths that spell the target.

    `log_probs` is [T, N, C] or [T, C], and need not be normalised. `targets` is [N, S], or all the
    labels end to end; the lengths are [N]. "mean" divides each loss by its target's length first.
    A sample with no path has an infinite loss, or 0 with `zero_infinity`, and no gradient.
    """
    y, frames, lengths = _integers(
        targets=targets, input_lengths=input_lengths, target_lengths=target_lengths
    )
    (x,), longest = as_floats(log_probs=log_probs), lattice.longest_of(y, lengths)
    return Bound(lattice.bind_ctc(x, y, frames, lengths, blank, reduction, zero_infinity, longest))


@operator
def rnnt_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Bound:
    """The transducer's −log P(targets), for `logits` [N, T, U + 1, C] and `targets` [N, U].

    The lengths are [N]. A positive `clamp` bounds each sample's gradient. Without
    `fused_log_softmax`, the logits are log-probabilities already. "mean" is over the batch.
    """
    (x,) = as_floats(logits=logits)
    given = _integers(targets=targets, logit_lengths=logit_lengths, target_lengths=target_lengths)
    return Bound(lattice.bind_rnnt(x, *given, blank, clamp, reduction, fused_log_softmax))


@operator
def linear_rnnt_loss(
    encoder: ArrayLike,
    predictor: ArrayLike,
    weight: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: str = "tanh",
    blank: int = -1,
    reduction: str = "mean",
) -> Bound:
    """`rnnt_loss` of activation(encoder[:, :, None] + predictor[:, None])·weightᵀ + bias.

    `encoder` is [N, T, D], `predictor` [N, U + 1, D] and `weight` [C, D]. `activation` is "tanh" or
    "relu". The logits exist only a chunk at a time.
    """
    e, p, w, b = as_floats(encoder=encoder, predictor=predictor, weight=weight, bias=bias)
    given = _integers(targets=targets, logit_lengths=logit_lengths, target_lengths=target_lengths)
    return Bound(joiner.bind(_JOINER, e, p, w, *given, b, activation, blank, reduction))
