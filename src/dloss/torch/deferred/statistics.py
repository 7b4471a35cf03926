"""What the softmax kernels find out about rows, in one sweep for most of what is asked of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.operator import Call
from dloss.heads import chunks
from dloss.heads.engines import Passes
from dloss.heads.log_probs import MOST_CLASSES
from dloss.ops import softmax
from dloss.torch import host, routes
from dloss.torch.deferred import sweep
from dloss.torch.deferred.autograd import reduce_rows
from dloss.torch.deferred.nodes import Node
from dloss.torch.deferred.patterns import Transform, steps_between, stripped, untransformed
from dloss.torch.host import HOST


class Statistics(NamedTuple):
    """One number for each row y, with p = softmax(y)."""

    log_prob: Any  # of its label
    picked: Any  # the element there, by the very steps that were asked for
    log_sum_exp: Any
    entropy: Any
    surprise: Any  # −Σ log p
    argmax: Any


class _Kernels(sweep.Reduction):
    def __init__(self, engine: str, transform: Transform, subject: object, steps: Any) -> None:
        self.engine, self.transform, self.subject = engine, transform, subject  # tells nodes apart
        self.in_place, self.values, self.steps = engine != "formula", self.find, steps

    def call(self, z: Tensor, labels: Tensor, entropy: bool = True, surprise: bool = True) -> Call:
        options = softmax.Options(checks.work_dtype(z), *self.transform, entropy, surprise)
        return Call(softmax.OP, (z, labels[:, 0], None, None), options)

    def find(self, z: Tensor, labels: Tensor) -> Statistics:
        call, tracked = self.call(z, labels), torch.is_grad_enabled()
        table = host.evaluate(call) if tracked else host.forward(call, self.engine)[0]
        found = softmax.Columns(*table.unbind(1))
        size = chunks.block(chunks.Head(z, z, None, "", z.shape[1]), len(z))
        blocks = zip(z.split(size), labels.split(size), strict=True)
        picked = torch.cat([self.steps(a).gather(1, at)[:, 0] for a, at in blocks])
        rest = found.log_sum_exp, found.entropy, found.surprise, found.argmax.long() - 1
        return Statistics(found.log_prob, picked.to(found.log_prob.dtype), *rest)

    def joins(self, other: sweep.Reduction, upstream: Sequence[Any]) -> bool:
        g = Statistics(*upstream)
        same = isinstance(other, _Kernels) and other.subject is self.subject
        return same and g.log_prob is None and g.picked is None

    def _slopes(self, z: Tensor, labels: Tensor, g: Statistics, spare: bool) -> Tensor:
        """Another chunk's matmul may round otherwise, so nothing of the forward pass is used."""
        columns = softmax.Columns(g.log_prob, g.entropy, g.log_sum_exp, None, None, g.surprise)
        if all(column is None for column in columns):
            return z.zero_() if spare else torch.zeros_like(z)
        passes = Passes(HOST, self.engine)
        call = self.call(z, labels, g.entropy is not None, g.surprise is not None)
        table, *saved = passes.forward(call)
        zeros = table.new_zeros(len(z))
        table = torch.stack([zeros if column is None else column for column in columns], 1)
        return passes.backward(call, saved, table, [z if spare else True, None, None, None])[0]

    def pullback(
        self, blocks: Sequence[Tensor], upstream: Sequence[Any], spare: bool
    ) -> list[tuple[Tensor, Tensor]]:
        (z, labels), g = blocks, Statistics(*upstream)
        if g.picked is not None:  # The steps are then elementwise.
            picked = z.detach().gather(1, labels).requires_grad_()
            value = self.steps(picked)[:, 0].to(g.picked.dtype)
            (slope,) = torch.autograd.grad(value, picked, g.picked)
        with torch.no_grad():
            dz = self._slopes(z.detach(), labels, g, spare)
            if g.picked is not None:
                dz.scatter_add_(1, labels, slope)
        return [(z, dz)]


def applies(node: Node) -> bool:
    return checks.dtype_of(node.meta) in checks.FLOATS and node.classes <= MOST_CLASSES


def cached(node: Node, rows: Tensor) -> Statistics | None:
    """The values for a `stripped` node, if a sweep has found them."""
    found, table = node.cache.get("statistics", (None, None))
    if found is None or not found[rows].all():
        return None
    return Statistics(*(a[rows.to(node.device)] for a in table))


@torch.inference_mode(False)
def _cache(node: Node, rows: Tensor, new: Statistics) -> None:
    count = math.prod(node.tokens)
    blank = torch.zeros(count, dtype=torch.bool, device="cpu"), [a.new_zeros(count) for a in new]
    found, table = node.cache.setdefault("statistics", blank)
    for column, a in zip(table, new, strict=True):
        column[rows.to(node.device)] = a.detach()
    found[rows] = True


def statistics(node: Node, rows: Tensor, labels: Any = None, of: Node | None = None) -> Statistics:
    """Without `labels`, the first two mean nothing, and no row is swept a second time. The element
    is picked `of` a node that is made from this one."""
    tracks = torch.is_grad_enabled() and node.requires_grad
    node, rows = stripped(node, rows)
    origin, own, transform = untransformed(node, rows)
    probe = Call(softmax.OP, (torch.empty(0, dtype=node.meta.dtype, device=node.device),), None)
    steps = steps_between(origin, of or origin)
    reduction = _Kernels(routes.engine_for(choice.name, probe), transform, node.cache, steps)
    known = None
    if labels is None:
        labels = torch.zeros_like(rows, device=node.device)
        if "statistics" in node.cache and len(new := rows[~node.cache["statistics"][0][rows]]):
            with torch.no_grad():
                statistics(node, new, labels[: len(new)])
        known = cached(node, rows)
    with torch.set_grad_enabled(tracks):
        found = Statistics(*reduce_rows(reduction, origin, own, labels, known=known))
    _cache(node, rows, found)
    return found
