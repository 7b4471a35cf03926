"""Recognise what the softmax kernels compute: a scale, a softcap, probabilities, an entropy."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.torch.deferred import steps
from dloss.torch.deferred.nodes import Applied, Moved, Node

aten = torch.ops.aten
LOGITS, LOG_SOFTMAX, SOFTMAX = "logits", "log_softmax", "softmax"
_TURNS: Any = {(aten.exp, LOG_SOFTMAX): SOFTMAX, (aten.log, SOFTMAX): LOG_SOFTMAX}


def _keeps_numbers(node: Node) -> bool:
    if not (isinstance(node, Applied) and node.name in (steps.COPY, steps.CAST)):
        return isinstance(node, Moved) and node.cut is None
    before, after = node.args[0].meta.dtype, node.meta.dtype
    return before == after or (
        before.is_floating_point and before.itemsize < 4 and after == torch.float32
    )


def stripped(node: Node, rows: Tensor) -> tuple[Node, Tensor]:
    """The earliest node whose rows hold the same numbers, and those rows."""
    while _keeps_numbers(node):
        taken = getattr(node, "taken", None)
        node, rows = node.args[0], rows if taken is None else taken[rows]
    return node, rows


class Transform(NamedTuple):
    """cap·tanh(scale·z / cap), or scale·z."""

    scale: float
    cap: float | None


def untransformed(node: Node, rows: Tensor) -> tuple[Node, Tensor, Transform]:
    """An earlier node and its rows, which the transform turns into these."""
    scale, cap = 1.0, None
    node, rows = stripped(node, rows)
    while isinstance(node, Applied) and node.parents[0].meta.dtype == node.meta.dtype:
        number = node.args[-1] if node.name in (aten.mul, aten.div) else None
        if isinstance(number, int | float) and 0 < number < math.inf:
            scale *= number if node.name is aten.mul else 1 / number
        elif node.name is aten.tanh and cap is None:
            cap = scale
        else:
            break
        node, rows = stripped(node.args[0], rows)
    return node, rows, Transform(scale, cap)


def steps_between(origin: Node, node: Node) -> Callable[[Tensor], Tensor]:
    """From a block of `origin` to one of a node that these patterns lead back to it."""
    chain = []
    while node is not origin:
        chain += [(node.op, node.args[1:])] * isinstance(node, Applied)
        node = node.args[0]
    return lambda z: functools.reduce(lambda a, step: step[0](a, *step[1]), reversed(chain), z)


class Form(NamedTuple):
    """sign·kind(node), for some of its rows."""

    kind: str | None
    sign: int
    node: Node
    rows: Tensor


def form(node: Node, rows: Tensor) -> Form:
    node, rows = stripped(node, rows)
    name = getattr(node, "name", None)
    if name not in (SOFTMAX, LOG_SOFTMAX, aten.neg, aten.exp, aten.log):
        return Form(LOGITS, 1, node, rows)
    inner = form(node.args[0], rows) if isinstance(node.args[0], Node) else None
    if inner and name in (SOFTMAX, LOG_SOFTMAX):
        return Form(name, 1, *stripped(node.args[0], rows))
    if inner and name is aten.neg and inner.kind != LOGITS:
        return inner._replace(sign=-inner.sign)
    if inner and inner.sign == 1 and (name, inner.kind) in _TURNS:
        return inner._replace(kind=_TURNS[name, inner.kind])
    return Form(LOGITS, 1, node, rows)


def summed(node: Node, rows: Tensor) -> Form | None:
    """If it is log p, p·log p or p·y for p = softmax(y), a form of the kind of its last factor:
    None, `LOG_SOFTMAX` or `LOGITS`."""
    tracks, whole = node.requires_grad, form(node, rows)
    if whole.kind == LOG_SOFTMAX:
        return whole._replace(kind=None)
    node, rows, sign = whole.node, whole.rows, 1
    if whole.kind == LOGITS and getattr(node, "name", None) is aten.neg:
        (node, rows), sign = stripped(node.args[0], rows), -1
    if whole.kind != LOGITS or not isinstance(node, Applied) or node.name is not aten.mul:
        return None
    if len(node.parents) != 2 or (tracks and not all(a.requires_grad for a in node.parents)):
        return None
    other, p = sorted((form(a, rows) for a in node.parents), key=lambda f: f.kind == SOFTMAX)
    same = p.node is other.node and torch.equal(p.rows, other.rows)
    if not same or p.kind != SOFTMAX or other.kind == SOFTMAX:
        return None
    return other._replace(sign=sign * p.sign * other.sign)
