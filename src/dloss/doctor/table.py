"""The operators that are examined, and on what."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dloss.core.primitives import Array, Namespace

Arguments = dict[str, Any]  # by dloss's names


class Size(NamedTuple):
    rows: int
    classes: int
    width: int  # of a layer's input


class Row(NamedTuple):
    name: str  # among the definitions in `dloss.testing`
    hard: tuple[str, ...]  # names of its cases there. Each new option or layout costs a compilation
    timed: Callable[[Size], Arguments]  # its arrays come first, in the operator's order
    plain: Callable[..., Array] | None = None  # (xp, nn, *arrays): for a framework that lacks it
    only: tuple[str, ...] = ()  # the front ends to examine, if not all that have it


@functools.lru_cache(4)
def _normal(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def _bits(size: Size) -> Arguments:
    return {"input": _normal(*size[:2]), "target": np.float32(_normal(*size[:2], 1) > 0)}


def _labelled(size: Size) -> Arguments:
    target = np.random.default_rng(0).integers(size.classes, size=size.rows)
    return {"input": _normal(*size[:2]), "target": target}


def _distributions(size: Size) -> Arguments:
    target = np.abs(_normal(*size[:2], 1)) / size.classes
    return {"input": _normal(*size[:2]), "target": target, "reduction": "sum"}


def _dropped(size: Size) -> Arguments:
    return {"input": _normal(*size[:2]), "p": 0.1}


def _two_models(size: Size) -> Arguments:
    return {"student_logits": _normal(*size[:2]), "teacher_logits": _normal(*size[:2], 1)}


def _head(size: Size) -> Arguments:
    weight = _normal(size.classes, size.width, 1) * size.width**-0.5
    target = np.random.default_rng(0).integers(size.classes, size=size.rows)
    return {"input": _normal(size.rows, size.width), "linear_weight": weight, "target": target}


def _tree(size: Size) -> Arguments:
    x, weight, target = _head(size).values()
    return {"input": x, "target": target, "weight": weight[1:]}


def _two_heads(size: Size) -> Arguments:
    x, w, _ = _head(size).values()
    return {"student_input": x, "student_weight": w, "teacher_input": -x, "teacher_weight": w}


def _utterances(size: Size) -> Arguments:
    """Eight, of as many frames as there are rows, with a label to every eighth frame."""
    classes = size.classes // 8
    scores = _normal(size.rows, 8 * classes).reshape(-1, 8, classes) - np.float32(np.log(classes))
    targets = np.random.default_rng(0).integers(1, classes, (8, size.rows // 8))
    lengths = {"input_lengths": np.full(8, size.rows), "target_lengths": np.full(8, size.rows // 8)}
    return {"log_probs": scores, "targets": targets} | lengths


def _bce(xp: Namespace, nn: Namespace, x: Array, y: Array) -> Array:
    return xp.mean(nn.softplus(x) - x * y)


def _focal(xp: Namespace, nn: Namespace, x: Array, y: Array) -> Array:
    miss = y + (1 - 2 * y) * nn.sigmoid(x)
    return (0.75 - 0.5 * y) * miss**2 * (nn.softplus(x) - x * y)


def _picked(xp: Namespace, x: Array, labels: Array) -> Array:
    return xp.take_along_axis(x, labels[:, None], axis=1)[:, 0]


def _nll(xp: Namespace, nn: Namespace, x: Array, labels: Array) -> Array:
    return -xp.mean(_picked(xp, x, labels))


def _cross_entropy(xp: Namespace, nn: Namespace, x: Array, labels: Array) -> Array:
    return _nll(xp, nn, nn.log_softmax(x, -1), labels)


def _kl(xp: Namespace, nn: Namespace, x: Array, t: Array) -> Array:
    return xp.sum(t * (xp.log(t) - x))


def _distil(xp: Namespace, nn: Namespace, student: Array, teacher: Array) -> Array:
    log_q, log_p = nn.log_softmax(student, -1), nn.log_softmax(teacher, -1)
    return xp.sum(xp.exp(log_p) * (log_p - log_q)) / len(student)


def _linear(xp: Namespace, nn: Namespace, x: Array, w: Array, labels: Array) -> Array:
    return _cross_entropy(xp, nn, x @ w.T, labels)


def _log_probs(xp: Namespace, nn: Namespace, x: Array, w: Array, labels: Array) -> Array:
    return _picked(xp, nn.log_softmax(x @ w.T, -1), labels)


def _linear_distil(xp: Namespace, nn: Namespace, x: Array, w: Array, y: Array, v: Array) -> Array:
    return _distil(xp, nn, x @ w.T, y @ v.T)


_BCE = "tails", "huge logits", "logits of exactly 0", "infinite logits"
_CLASSES = "tails", "logits near 200", "equal logits", "masked classes", "whole blocks masked"
_KL = "tails", "zero targets", "masked classes of probability 0"
_DISTIL = "tails", "nearly equal logits", "masked classes"
_CTC = "tails", "repeated labels", "masked classes", "scores that are not normalised"
ROWS = [
    Row("binary_cross_entropy_with_logits", _BCE, _bits, _bce),
    Row("sigmoid_focal_loss", ("tails", "logits of exactly 0"), _bits, _focal),
    Row("cross_entropy", (*_CLASSES, "an ignored class"), _labelled, _cross_entropy),
    Row("nll_loss", ("masked classes", "ignored rows, reduction='mean'"), _labelled, _nll),
    Row("kl_div", _KL, _distributions, _kl),
    Row("distillation_loss", _DISTIL, _two_models, _distil),
    Row("hsigmoid_loss", ("tails", "paths of unequal length"), _tree),
    Row("dropout", ("training", "p=0.9"), _dropped),
    Row("linear_cross_entropy", ("tails", "ignored rows, reduction='mean'"), _head, _linear),
    Row("linear_log_probs", ("tails", "ignored rows"), _head, _log_probs),
    Row("linear_distillation_loss", ("tails",), _two_heads, _linear_distil),
    # In JAX and Paddle it takes logits, and so is not the definition's.
    Row("ctc_loss", _CTC, _utterances, only=("numpy", "torch")),
]
