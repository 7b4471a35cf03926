"""What the softmax kernels find out about rows, in one sweep for most of what is asked of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.compiler.rowwise.spec import LABEL, ROW
from dloss.compiler.rowwise.tracing import call_of
from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.operator import Call
from dloss.heads import chunks
from dloss.heads.engines import Passes
from dloss.heads.log_probs import MOST_CLASSES
from dloss.heads.objective import transformed
from dloss.losses import cross_entropy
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


def _of_row(xp: Any, z: Any, *, label: Any, names: Sequence[str], **transform: Any) -> Any:
    y = transformed(xp, z, **transform)
    log_p = xp.log_softmax(y)
    found = Statistics(
        xp.pick(log_p, label), None, xp.logsumexp(y), xp.entropy(y), -xp.sum(log_p), xp.argmax(y)
    )
    return [getattr(found, name) for name in names], 1


_IN_KERNEL = "log_prob", "log_sum_exp", "entropy", "surprise", "argmax"


class _Kernels(sweep.Reduction):
    def __init__(self, engine: str, transform: Transform, subject: object, steps: Any) -> None:
        self.engine, self.transform, self.subject = engine, transform, subject  # tells nodes apart
        self.in_place, self.values, self.steps = engine != "formula", self.find, steps

    def call(self, z: Tensor, labels: Tensor, names: tuple[str, ...] = _IN_KERNEL) -> Call:
        scale, cap = self.transform
        operands: dict[str, Any] = {"label": (labels[:, 0], LABEL)}
        operands |= {} if scale == 1 else {"scale": (scale, ROW)}
        operands |= {} if cap is None else {"cap": (cap, ROW)}
        return call_of(_of_row, checks.work_dtype(z), [z], operands, (("names", names),))

    def find(self, z: Tensor, labels: Tensor) -> Statistics:
        call, tracked = self.call(z, labels), torch.is_grad_enabled()
        value = host.evaluate(call) if tracked else Passes(HOST, self.engine).forward(call)[0]
        log_prob, log_sum_exp, entropy, surprise, argmax = value.view(len(_IN_KERNEL), len(z))
        size = chunks.block(chunks.Head(z, z, None, "", z.shape[1]), len(z))
        blocks = zip(z.split(size), labels.split(size), strict=True)
        picked = torch.cat([self.steps(a).gather(1, at)[:, 0] for a, at in blocks])
        return Statistics(
            log_prob, picked.to(value.dtype), log_sum_exp, entropy, surprise, argmax.long()
        )

    def joins(self, other: sweep.Reduction, upstream: Sequence[Any]) -> bool:
        g = Statistics(*upstream)
        same = isinstance(other, _Kernels) and other.subject is self.subject
        return same and g.log_prob is None and g.picked is None

    def _slopes(self, z: Tensor, labels: Tensor, g: Statistics, spare: bool) -> Tensor:
        """Another chunk's matmul may round otherwise, so nothing of the forward pass is used."""
        if all(getattr(g, name) is None for name in _IN_KERNEL):
            return z.zero_() if spare else torch.zeros_like(z)
        # The first two cost nothing, so they make no kernels of their own.
        names = *_IN_KERNEL[:2], *[k for k in _IN_KERNEL[2:4] if getattr(g, k) is not None]
        call, zeros = self.call(z, labels, names), z.new_zeros(len(z))
        flat = torch.cat([zeros if getattr(g, k) is None else getattr(g, k) for k in names])
        return Passes(HOST, self.engine).both(call, flat, [z if spare else True, None])[1][0]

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
    like = torch.empty(0, dtype=node.meta.dtype, device=node.device)
    probe = Call(cross_entropy.OP, (like,), None)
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
