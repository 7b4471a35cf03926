"""What the softmax kernels find out about rows, in one sweep for most of what is asked of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.core import checks
from dloss.heads import chunks
from dloss.heads.log_probs import MOST_CLASSES
from dloss.torch.deferred import inputs, sweep
from dloss.torch.deferred.autograd import reduce_rows
from dloss.torch.deferred.fusion import Fused
from dloss.torch.deferred.nodes import Node, Product
from dloss.torch.deferred.patterns import steps_between, stripped, untransformed
from dloss.torch.host import sent


class Statistics(NamedTuple):
    """One number for each row y, with p = softmax(y)."""

    log_prob: Any  # of its label
    picked: Any  # the element there, by the very steps that were asked for
    log_sum_exp: Any
    entropy: Any
    sum_of_nll: Any  # −Σ log p
    argmax: Any


def _of_row(xp: Any, y: Any, label: Any, names: Sequence[str]) -> list[Any]:
    log_p = xp.log_softmax(y)
    found = Statistics(
        xp.pick(log_p, label), xp.pick(y, label), xp.logsumexp(y), xp.entropy(y), -xp.sum(log_p),
        xp.argmax(y),
    )  # fmt: skip
    return [getattr(found, name) for name in names]


class _Kernels(Fused):
    """`then` are the steps from the node to the one whose element is picked, if any is."""

    def __init__(self, node: Node, rows: Tensor, then: Any) -> None:
        super().__init__(node, _of_row, Statistics._fields)
        self.subject, self.then = node.cache, then  # The first tells nodes apart.
        origin, _, (scale, cap) = untransformed(node, rows)
        self.steepest = max(1, scale) * max(1, cap or 1) if isinstance(origin, Product) else None

    def values(self, *blocks: Tensor) -> Statistics:
        found = Statistics(*super().values(*blocks))
        picked = found.picked if self.then is None else self._picked(blocks).to(found.picked.dtype)
        return found._replace(picked=picked, argmax=found.argmax.long())

    def _picked(self, blocks: Sequence[Tensor]) -> Tensor:
        """By PyTorch's own steps, on a few rows at a time."""
        shared = [i for i, read in self.operands.items() if read.rows is None]
        labels, found = blocks[-1], []
        head = chunks.Head(labels, labels, None, "", self.classes)
        for cut in chunks.cuts(len(labels), chunks.block(head, len(labels))):
            (y,) = self.steps.run([a if i in shared else a[cut] for i, a in enumerate(blocks)])
            found.append(self.then(y).gather(1, labels[cut])[:, 0])
        return torch.cat(found)

    def joins(self, other: sweep.Reduction, upstream: Sequence[Any]) -> bool:
        g = Statistics(*upstream)
        same = isinstance(other, _Kernels) and other.subject is self.subject
        return same and g.log_prob is None and g.picked is None

    def reach(self, upstream: Sequence[Any]) -> Tensor | None:
        factors = Statistics(1, 1, 1, math.log(self.classes) + 1, self.classes, 0)
        terms = [
            g.abs().nan_to_num(0, 0).max() * k
            for g, k in zip(upstream, factors, strict=True)
            if g is not None
        ]
        return None if self.steepest is None else self.steepest * sum(terms[1:], terms[0])

    def pullback(
        self, blocks: Sequence[Tensor], upstream: Sequence[Any], spare: bool, ending: Any = None
    ) -> list[tuple[Tensor, Tensor]]:
        """The first three cost nothing, so they make no kernels of their own."""
        g, zeros = (
            Statistics(*upstream),
            blocks[-1].new_zeros(len(blocks[-1]), dtype=getattr(torch, self.work)),
        )
        names = *g._fields[:3], *[k for k in g._fields[3:5] if getattr(g, k) is not None]
        given = [zeros if getattr(g, name) is None else getattr(g, name) for name in names]
        return super().pullback(blocks, given, spare, (_of_row, names))


def applies(node: Node) -> bool:
    return checks.dtype_of(node.meta) in checks.FLOATS and node.classes <= MOST_CLASSES


def cached(node: Node, rows: Tensor) -> Statistics | None:
    """The values for a `stripped` node, if a sweep has found them."""
    found, table = node.cache.get("statistics", (None, None))
    if found is None or not found[rows].all():
        return None
    return Statistics(*(a[sent(rows, node.device)] for a in table))


@torch.inference_mode(False)
def _cache(node: Node, rows: Tensor, new: Statistics) -> None:
    count = math.prod(node.tokens)
    blank = torch.zeros(count, dtype=torch.bool, device="cpu"), [a.new_zeros(count) for a in new]
    found, table = node.cache.setdefault("statistics", blank)
    for column, a in zip(table, new, strict=True):
        column[sent(rows, node.device)] = a.detach()
    found[rows] = True


def statistics(node: Node, rows: Tensor, labels: Any = None, of: Node | None = None) -> Statistics:
    """Without `labels`, the first two mean nothing, and no row is swept a second time. The element
    is picked `of` a node that is made from this one. If that holds the same numbers, the
    log-probability means nothing."""
    tracks = torch.is_grad_enabled() and node.requires_grad
    node, rows = stripped(node, rows)
    reduction = _Kernels(node, rows, of and steps_between(node, of))
    known = None
    if labels is None:
        labels = torch.zeros_like(rows, device=node.device)
        if "statistics" in node.cache and len(new := rows[~node.cache["statistics"][0][rows]]):
            with torch.no_grad():
                statistics(node, new, labels[: len(new)])
        known = cached(node, rows)
    elif of is not None and stripped(of, rows[:0])[0] is node and (before := cached(node, rows)):
        elements = (
            inputs.elements(node.args[0].tensors, rows, labels)
            if isinstance(node, Product)
            else None
        )
        known = (
            None if elements is None else before._replace(picked=elements.to(before.picked.dtype))
        )
    with torch.set_grad_enabled(tracks):
        found = Statistics(*reduce_rows(reduction, node, rows, labels, known=known))
    _cache(node, rows, found)
    return found
