"""CTC and the transducer: −log of the sum over a target's alignments, which one lattice holds.

A path takes one step after another, and each emits the blank or the next label. At position u,
after u labels, it is in one of two states: it emits the blank, or it emits label u.

    blank'[u] = (blank[u] + label[u − 1]) · P(blank)
    label'[u] = (blank[u] + label[u − 1] + label[u]) · P(label u)

CTC's steps are its frames, then one that emits the blank for free; a label does not follow its
equal directly. The transducer's step k reads frame k − u, and has no term label[u]. So in both, a
path ends with a blank at the last position.
"""

import math
from typing import NamedTuple

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array
from dloss.ops.lattice import formula, samples
from dloss.ops.lattice.samples import TRANSDUCER, Saved, sizes_of


class Options(NamedTuple):
    dtype: str
    reduction: str
    layout: str  # the scores' axes, as `samples.py` spells them
    blank: int
    normalize: bool  # whether a log-softmax comes first
    zero_infinity: bool = False
    clamp: float | None = None  # bounds each sample's gradient, before the upstream one scales it
    longest: int | None = None  # of the targets that lie end to end, if it is known


def least_loss(options: Options) -> float:
    """After a log-softmax the paths' probabilities sum to at most 1, but for rounding."""
    return 0.0 if options.normalize else -math.inf


def results(arrays: Arrays, options: Options) -> list[Result]:
    size, work = sizes_of(arrays[0], arrays[1], options), checks.work_dtype(arrays[0])
    batch, rows = size.batch, (size.batch, size.frames, size.rows)
    saved = Saved(
        Result((batch, 2), "int64"),
        Result((batch, 3, size.positions), "int64"),
        Result(rows, "uint8"),
        Result((2 if options.normalize else 0, *rows), work),
        Result((batch, size.steps, 2, size.positions), work),
        Result((batch, 5, size.positions + 1), "float64"),
        Result((batch,), work),
    )
    unreduced = options.reduction == "none" and "N" in options.layout
    return [Result((batch,) if unreduced else (), options.dtype), *saved]


def _operator(name: str, scores: str, lengths: str) -> Operator:
    arrays = scores, "targets", lengths, "target_lengths", "skipped"
    return Operator(name, __name__, arrays, Options, results, formula, samples.check_indices)


CTC = _operator("ctc_loss", "log_probs", "input_lengths")
RNNT = _operator("rnnt_loss", "logits", "logit_lengths")


def check_lengths(name: str, lengths: Array, batch: int) -> Array:
    """Return them with one axis."""
    checks.check_array(name, lengths, checks.INDICES)
    if lengths.ndim != 1 and tuple(lengths.shape) in ((batch, 1), (1, batch), ()):
        lengths = lengths.reshape((-1,))
    checks.check_shape(name, lengths, (batch,), "one length for each sample")
    return lengths


def check_padded(targets: Array, batch: int, others: str = "") -> None:
    checks.check_array("targets", targets, checks.INDICES)
    if targets.ndim != 2 or targets.shape[0] != batch:
        raise BadValue(
            f"targets has shape {tuple(targets.shape)}; expected [{batch}, labels]{others}"
        )


def check_transducer(batch: int, targets: Array, frames: Array, lengths: Array) -> Arrays:
    check_padded(targets, batch)
    frames = check_lengths("logit_lengths", frames, batch)
    return targets, frames, check_lengths("target_lengths", lengths, batch)


def check_blank(blank: int, classes: int) -> int:
    """The transducer's, which may count from the end."""
    blank = checks.check_integer("blank", blank, -classes, classes - 1)
    return blank + classes if blank < 0 else blank


def longest_of(targets: Array, lengths: Array) -> int | None:
    """Read the lengths of targets that lie end to end, so that the table need not be wider."""
    if getattr(targets, "ndim", 0) != 1 or not hasattr(lengths, "dtype") or 0 in lengths.shape:
        return None
    checks.check_array("target_lengths", lengths, checks.INDICES)
    return min(max(0, int(lengths.max())), targets.shape[0])


def bind_ctc(
    scores: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    longest: int | None = None,
    normalize: bool = False,
    batch_first: bool = False,
    skipped: Array | None = None,
) -> Call:
    """`skipped` [N, T] marks frames within the lengths that are padding too."""
    dtype = checks.check_array("log_probs", scores, checks.FLOATS)
    if scores.ndim not in (2, 3):
        raise BadValue(f"log_probs has shape {tuple(scores.shape)}; expected [T, N, C] or [T, C]")
    layout = "TC" if scores.ndim == 2 else "NTC" if batch_first else "TNC"
    batch = scores.shape[layout.index("N")] if "N" in layout else 1
    checks.check_array("targets", targets, checks.INDICES)
    if targets.ndim != 1:
        check_padded(targets, batch, ", or all the labels end to end")
    elif layout == "TC":
        targets = targets[None]
    lengths = (
        check_lengths("input_lengths", input_lengths, batch),
        check_lengths("target_lengths", target_lengths, batch),
    )
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        layout,
        checks.check_integer("blank", blank, 0, scores.shape[-1] - 1),
        normalize,
        bool(zero_infinity),
        None,
        longest,
    )
    return Call(CTC, (scores, targets, *lengths, skipped), options)


def bind_rnnt(
    logits: Array,
    targets: Array,
    logit_lengths: Array,
    target_lengths: Array,
    blank: int,
    clamp: float,
    reduction: str,
    fused_log_softmax: bool,
) -> Call:
    dtype = checks.check_array("logits", logits, checks.FLOATS)
    if logits.ndim != 4 or logits.shape[2] == 0:
        raise BadValue(f"logits has shape {tuple(logits.shape)}; expected [N, T, U + 1, C]")
    indices = check_transducer(logits.shape[0], targets, logit_lengths, target_lengths)
    clamp = checks.check_number("clamp", clamp, -float("inf"), float("inf"))
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        TRANSDUCER,
        check_blank(blank, logits.shape[3]),
        bool(fused_log_softmax),
        False,
        clamp if clamp > 0 else None,
    )
    return Call(RNNT, (logits, *indices, None), options)
