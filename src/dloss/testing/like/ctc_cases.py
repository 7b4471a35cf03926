"""The inputs on which CTC is hard. The scores are normalised, but where a case says otherwise."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from dloss.ops.cross_entropy.formula import log_softmax
from dloss.testing.like.cases import Case, _case, _logits, _reductions


def _batch(r: Generator, frames: list[int], lengths: list[int], classes: int) -> dict[str, Any]:
    """No label is the first class or the last, so that either can be the blank."""
    return {
        "log_probs": log_softmax(np, _logits(r, max(frames), len(frames), classes)),
        "targets": r.integers(1, classes - 1, (len(frames), max(lengths))),
        "input_lengths": np.array(frames),
        "target_lengths": np.array(lengths),
    }


def ctc(r: Generator) -> Iterator[Case]:
    full, base = _batch(r, [9] * 3, [4] * 3, 7), _batch(r, [9, 7, 5], [4, 2, 3], 7)
    x, targets = base["log_probs"], base["targets"]
    yield from _reductions(full)
    yield from _reductions(base, "unequal lengths, ")
    yield _case("repeated labels", base, targets=np.tile([2, 2, 2, 5], (3, 1)))
    yield _case("the last class as the blank", base, blank=6)
    yield _case("scores that are not normalised", base, log_probs=_logits(r, *x.shape))
    yield _case("tails", base, log_probs=log_softmax(np, np.where([[1], [0], [0]], x, 6 * x)))
    yield _case("ragged sizes", _batch(r, [133, 90], [37, 11], 5))
    yield _case("an empty target", base, "empty targets", target_lengths=np.array([4, 0, 3]))
    joined = targets[np.arange(4) < base["target_lengths"][:, None]]
    yield _case("labels end to end", base, "labels end to end", targets=joined)
    masked = np.where(np.arange(7) == 6, -np.inf, x)
    masked[0, :, 0] = -np.inf  # The paths that begin with a label are left.
    yield _case("masked classes", base, limit=True, log_probs=log_softmax(np, masked))
    short = {"input_lengths": np.array([9, 7, 2]), "zero_infinity": True}
    yield _case("a sample with no path", base | short, limit=True)
