"""A transducer's joiner and its loss together, so that the joint tensor never exists.

Its logits are activation(encoder[n, t] + predictor[n, u])·weightᵀ + bias.
"""

from typing import NamedTuple

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Array, Namespace
from dloss.heads import linear
from dloss.heads.driver import BLOCKS
from dloss.heads.joiner import formula
from dloss.heads.joiner.driver import Driver
from dloss.heads.sweep import ChooseMatmul
from dloss.ops import lattice
from dloss.ops.lattice import samples

ACTIVATIONS = ("tanh", "relu")


class Options(NamedTuple):
    dtype: str
    reduction: str
    blank: int
    activation: str
    matmul: str  # the dtype of the matmuls
    chunk: int | None = None  # pairs of a frame and a position


def results(arrays: Arrays, options: Options) -> list[Result]:
    """The loss, and each sample's gradient by the log-probabilities of its blanks and labels."""
    (batch, frames, _), positions = arrays[0].shape, arrays[1].shape[1]
    value = Result((batch,) if options.reduction == "none" else (), options.dtype)
    return [value, Result((batch, frames, positions, 2), checks.work_dtype(*arrays))]


def check_indices(
    xp: Namespace, encoder: Array, predictor: Array, weight: Array, bias: Array, targets: Array,
    frames: Array, lengths: Array, options: Options,
) -> None:  # fmt: skip
    batch, positions, _ = predictor.shape
    size = samples.transducer_sizes(batch, encoder.shape[1], positions, weight.shape[0])
    samples.check(xp, size, targets, frames, lengths, formula.settings(options))


def operator(matmul: ChooseMatmul) -> Operator:
    """With a framework's matmuls."""
    arrays = "encoder", "predictor", "weight", "bias", *lattice.RNNT.arrays[1:4]
    parts = Options, results, formula, check_indices
    op = Operator("linear_rnnt_loss", __name__, arrays, *parts, driver=Driver(matmul))
    op.engines.add(BLOCKS)
    return op


def bind(
    op: Operator,
    encoder: Array,
    predictor: Array,
    weight: Array,
    targets: Array,
    logit_lengths: Array,
    target_lengths: Array,
    bias: Array | None,
    activation: str,
    blank: int,
    reduction: str,
) -> Call:
    dtype = checks.promote(
        linear.check_head(encoder, weight, bias, ("encoder", "weight", "bias")),
        checks.check_array("predictor", predictor, checks.FLOATS),
    )
    linear.check_matrix("weight", weight)
    if encoder.ndim != 3:
        raise BadValue(f"encoder has shape {tuple(encoder.shape)}; expected [N, T, D]")
    (batch, _, width), shape = encoder.shape, tuple(predictor.shape)
    if len(shape) != 3 or shape[0] != batch or shape[1] == 0 or shape[2] != width:
        raise BadValue(f"predictor has shape {shape}; expected [{batch}, U + 1, {width}]")
    indices = lattice.check_transducer(batch, targets, logit_lengths, target_lengths)
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        lattice.check_blank(blank, weight.shape[0]),
        checks.check_choice("activation", activation, ACTIVATIONS),
        dtype,
    )
    return Call(op, (encoder, predictor, weight, bias, *indices), options)
