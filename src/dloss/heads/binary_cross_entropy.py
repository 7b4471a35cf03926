"""Binary cross entropy of a linear head, against a list of each token's positive classes."""

import math
from typing import Any, NamedTuple

from dloss.compiler.rowwise.spec import CLASS, ROW
from dloss.core import checks
from dloss.core.operator import Arrays, Call, Result
from dloss.core.primitives import Array, Namespace, cast
from dloss.heads import ids
from dloss.heads import linear as heads
from dloss.heads.objective import IDS, Objective, Operand, define
from dloss.losses import bce


def loss(xp: Any, z: Any, *, positives: Any, pos_weight: Any = None) -> Any:
    return xp.sum(bce.loss(xp, z, positives, None, pos_weight, ignore_index=None)), 1


class BinaryCrossEntropy(Objective):
    """Its target exists a tile at a time, as booleans."""

    names, function, by_class = (*heads.NAMES, "positives", "pos_weight"), loss, True

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        positives = ids.by_row(xp, self.given["positives"])
        self.operands["positives"] = Operand(positives, IDS)
        self.valid = self.validity(xp.any(positives >= self.classes, axis=1))
        self.weights = weights = self.widened(self.given["pos_weight"])
        if weights is not None:
            is_one = math.prod(weights.shape) == 1
            own = (xp.reshape(weights, ()), ROW) if is_one else (weights, CLASS)
            self.operands["pos_weight"] = Operand(*own, "pos_weight")

    def losses(self, values: Array) -> Array:
        return cast(self.xp, self.shard.summed(self.widened(values)), values.dtype)

    def count(self) -> int:
        return self.tokens * self.classes

    def reach(self) -> Any:
        weights = self.weights
        return 1 if weights is None or 0 in weights.shape else 1 + self.xp.max(self.xp.abs(weights))


class Options(NamedTuple):
    dtype: str
    reduction: str
    matmul: str  # this and the rest as for linear_cross_entropy
    chunk: int | None = None
    ahead: int = 0


def results(arrays: Arrays, options: Options) -> list[Result]:
    """Without a reduction, each token has the sum over its classes."""
    tokens = tuple(arrays[0].shape[:-1])
    return [Result(tokens if options.reduction == "none" else (), options.dtype)]


def check_indices(
    xp: Namespace, x: Array, weight: Array, bias: Array, positives: Array, pos_weight: Array,
    options: Options,
) -> None:  # fmt: skip
    ids.check_range(xp, "positives", positives, heads.classes_of(weight, options))


OP = define(
    "linear_binary_cross_entropy", BinaryCrossEntropy.names, Options, BinaryCrossEntropy, results,
    check_indices,
)  # fmt: skip


def bind(
    input: Array,
    linear_weight: Array,
    positives: Array,
    linear_bias: Array | None,
    pos_weight: Array | None,
    reduction: str,
) -> Call:
    """The bias and `pos_weight` each have one element, or one for each class."""
    dtype = heads.check_head(input, linear_weight, None)
    heads.check_matrix("linear_weight", linear_weight)
    checks.check_array("positives", positives, checks.INDICES)
    ids.check("positives", positives, input.shape[:-1])
    classes = linear_weight.shape[:1]
    if linear_bias is not None:
        own = heads.check_one_or_each("linear_bias", linear_bias, checks.FLOATS, classes, "class")
        dtype = checks.promote(dtype, own) if linear_bias.ndim else dtype  # as PyTorch promotes
    if pos_weight is not None:
        heads.check_one_or_each("pos_weight", pos_weight, checks.NUMBERS, classes, "class")
    options = Options(dtype, checks.check_choice("reduction", reduction, checks.REDUCTIONS), dtype)
    return Call(OP, (input, linear_weight, linear_bias, positives, pos_weight), options)
