"""Cross entropy of a linear head."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dloss.compiler.rowwise.spec import CLASS, ELEMENT, LABEL
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Arrays, Call, Result
from dloss.core.primitives import (
    Array,
    Namespace,
    add_rows,
    as_index,
    cast,
    divide,
    is_fixed_at,
    times,
    total,
)
from dloss.heads import ids, shards
from dloss.heads import linear as heads
from dloss.heads.objective import Objective, Operand, define, transformed
from dloss.losses import cross_entropy


def loss(
    xp: Any, z: Any, *, label: Any = None, probabilities: Any = None, weight: Any = None,
    keep: Any = None, smoothing: Any = None, z_loss: Any = None, scale: Any = None, cap: Any = None,
    excluded: Any = None,
) -> Any:  # fmt: skip
    y = transformed(xp, z, scale, cap, excluded)
    if excluded is not None and smoothing is not None:  # It is spread over the other classes.
        weight = xp.where(excluded != 0, 0, 1 if weight is None else weight)
        smoothing = smoothing * xp.classes / xp.sum(excluded == 0)
    if label is None:
        value, share = cross_entropy.of_probabilities(xp, y, probabilities, weight, keep, smoothing)
    else:
        value, share = cross_entropy.of_labels(xp, y, label, weight, keep, smoothing)
    return value if z_loss is None else value + share * z_loss * xp.logsumexp(y) ** 2, share


def is_soft(target: Array) -> bool:
    return checks.dtype_of(target) not in checks.INDICES


class CrossEntropy(Objective):
    names, function = (*heads.NAMES, "target", "weight", "scales", "exclude"), loss

    def __init__(self, xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> None:
        super().__init__(xp, arrays, options, dtype)
        target, self.weight = self.given["target"], self.widened(self.given["weight"])
        self.columns, self.is_soft, operands = self.places, is_soft(target), self.operands
        if self.is_soft:
            operands["probabilities"], self.by_blocks = Operand(target, ELEMENT, "target"), True
        else:
            self._add_labels(xp.reshape(target, (self.tokens, *self.places)))
        if self.weight is not None:
            operands["weight"] = Operand(self.shard.own(self.weight), CLASS, "weight")
        if not is_fixed_at(options.label_smoothing, 0):
            operands["keep"] = Operand(1 - options.label_smoothing)
            operands["smoothing"] = Operand(options.label_smoothing)
        if not is_fixed_at(options.z_loss, 0):
            operands["z_loss"] = Operand(options.z_loss)
        self.add_transform(options.logit_scale, options.softcap, "scales")

    def _add_labels(self, target: Array) -> None:
        """The function can tell ignored and bad labels itself. But a shard's are not all its own,
        and without a reduction a bad one's NaN must wait for its upstream gradient."""
        xp, options, exclude = self.xp, self.options, self.given["exclude"]
        self.target = as_index(xp, target)
        self.kept = self.counted = self.target != options.ignore_index
        for _ in self.places:
            self.kept = xp.any(self.kept, axis=1)
        is_whole = type(self.shard) is shards.Whole
        self.is_masked = is_whole and options.reduction != "none" and exclude is None
        if self.is_masked:
            self.operands["label"] = Operand(self.target, LABEL)
            self.ignore_index = options.ignore_index
            return
        labels, _, bad = checks.classify(xp, target, self.classes, options.ignore_index)
        self.operands["label"] = self.local_labels(labels, self.counted)
        if exclude is not None:  # A token cannot exclude its own label.
            listed = ids.by_row(xp, exclude)
            listed = xp.where(listed == labels[:, None], -1, listed)
            bad = bad | self.add_ids("excluded", listed)
        self.valid = self.validity(bad)

    def labels(self) -> Array:
        """With 0 for those that name no class."""
        return checks.classify(self.xp, self.target, self.classes, self.options.ignore_index)[0]

    def prepare_passes(self) -> None:
        if self.is_masked and self.options.reduction == "mean" and self.weight is None:
            self.is_plain_mean, self.counts = True, self.xp.sum(self.counted, dtype=self.dtype)

    def count(self) -> Any:
        xp = self.xp
        if self.is_plain_mean:
            return self.counts
        if self.is_soft:
            return self.tokens * math.prod(self.places)
        each = 1.0 if self.weight is None else cast(xp, self.weight[self.labels()], self.dtype)
        return total(xp, xp.where(self.counted, each, cast(xp, self.counted, self.dtype)))

    def reach(self) -> Any:
        xp, t = self.xp, self.given["target"]
        most = 1 if self.weight is None else xp.max(xp.abs(self.weight))
        if self.is_soft:  # A bound on Σ |t| that needs no copy of t.
            axis = 1 if self.places else -1
            sums = self.widened(xp.sum(t, axis=axis))
            if t.shape[axis]:
                least = xp.clip(self.widened(xp.min(t, axis=axis)), max=0.0)
                sums = sums - 2 * t.shape[axis] * least
            most = most * (xp.max(self.shard.summed(sums)) + self.options.label_smoothing)
        # A log-sum-exp stays below about 64 wherever z_loss is in use.
        return self.steepest() * (most + (1 + most) * 128 * self.options.z_loss)

    def gradient(self, name: str, summed: Array, g: Array, values: Callable[[], Array]) -> Array:
        """A mean divides by the labels' weights, which no tile knows."""
        if name != "weight" or self.is_soft or self.options.reduction != "mean":
            return summed
        xp = self.xp
        mean = divide(xp, total(xp, cast(xp, values(), self.dtype)), self.count())
        each = xp.reshape(xp.where(self.counted, times(xp, g, mean), 0.0), (-1,))
        return summed - add_rows(xp, self.classes, xp.reshape(self.labels(), (-1,)), each)


def divisor(xp: Namespace, target: Array, w: Array, classes: int, ignore_index: int) -> Array:
    """A mean's, for a caller that adds up the loss in parts. It is summed in the dtype of `w`."""
    label, kept, _ = checks.classify(xp, target, classes, ignore_index)
    return xp.sum(kept if w is None else xp.where(kept, w[label], 0.0))


class Options(NamedTuple):
    dtype: str
    reduction: str
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    matmul: str  # the dtype of the matmuls' operands
    chunk: int | None = None  # tokens at a time, if not as many as the memory budget allows
    ahead: int = 0  # bit i: the forward pass makes array i's gradient too


def results(arrays: Arrays, options: Options) -> list[Result]:
    x, weight = arrays[:2]
    shape = (*x.shape[:-1], *weight.shape[1:-1]) if options.reduction == "none" else ()
    return [Result(shape, options.dtype)]


def check_indices(xp: Namespace, *arguments: Any) -> None:
    _, weight, _, target, _, _, exclude, options = arguments
    classes = heads.classes_of(weight, options)
    if not is_soft(target):
        checks.check_range(xp, target, classes, options.ignore_index)
    ids.check_range(xp, "exclude", exclude, classes)


OP = define(
    "linear_cross_entropy", CrossEntropy.names, Options, CrossEntropy, results, check_indices
)


def bind(
    input: Array,
    linear_weight: Array,
    target: Array,
    linear_bias: Array | None,
    weight: Array | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    logit_scale: Any,
    softcap: float | None,
    z_loss: float,
    exclude: Array | None = None,
) -> Call:
    matmul = dtype = heads.check_head(input, linear_weight, linear_bias)
    tokens, (classes, *extra) = tuple(input.shape[:-1]), linear_weight.shape[:-1]
    if extra and input.ndim != 2:
        raise BadValue(
            f"input has shape {tuple(input.shape)}; expected [N, features], "
            "since linear_weight has more than two axes"
        )
    if weight is not None:
        checks.check_array("weight", weight, checks.NUMBERS)
        checks.check_shape("weight", weight, (classes,), "one for each class")
    target_dtype = checks.check_array("target", target, checks.INDICES + checks.FLOATS)
    if target_dtype in checks.FLOATS:
        why = "the shape of the logits, since floats are probabilities (class indices are integers)"
        checks.check_shape("target", target, (*tokens, classes, *extra), why)
        if ignore_index is not None:
            raise BadValue(f"ignore_index is {ignore_index}, but needs class indices as target")
        dtype = checks.promote(dtype, target_dtype)
    else:
        checks.check_shape("target", target, (*tokens, *extra), "one class index for each token")
    ids.check("exclude", exclude, tokens)
    if exclude is not None and (extra or target_dtype in checks.FLOATS):
        raise BadValue("exclude needs one class index for each token as target")
    scales, scale, cap = heads.check_transform(input, logit_scale, softcap)
    options = Options(
        dtype,
        checks.check_choice("reduction", reduction, checks.REDUCTIONS),
        -100 if ignore_index is None else checks.check_integer("ignore_index", ignore_index),
        checks.check_number("label_smoothing", label_smoothing, 0, 1),
        scale,
        cap,
        checks.check_number("z_loss", z_loss, 0, 1e30),
        matmul,
    )
    return Call(OP, (input, linear_weight, linear_bias, target, weight, scales, exclude), options)
