"""What the softmax kernels find out about rows, in one sweep for most of what is asked of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.operator import Call
from dloss.heads.engines import Passes
from dloss.heads.log_probs import MOST_CLASSES
from dloss.ops import softmax
from dloss.torch import engines, routes
from dloss.torch.deferred import steps, sweep
from dloss.torch.deferred.asking import ask
from dloss.torch.deferred.nodes import Applied, Moved, Node
from dloss.torch.host import HOST


class Statistics(NamedTuple):
    """One number for each row y, with p = softmax(y). The last three have no gradient."""

    log_prob: Any  # of its label
    picked: Any  # y there
    log_sum_exp: Any
    entropy: Any
    surprise: Any  # −Σ log p
    argmax: Any
    top: Any  # y there
    top_log_prob: Any


class _Kernels(sweep.Question):
    def __init__(self, engine: str) -> None:
        self.engine, self.in_place = engine, engine != "formula"

    @staticmethod
    def call(y: Tensor, labels: Tensor, entropy: bool = True, surprise: bool = True) -> Call:
        options = softmax.Options(checks.work_dtype(y), 1.0, None, entropy, surprise)
        return Call(softmax.OP, (y, labels[:, 0], None, None), options)

    def values(self, y: Tensor, labels: Tensor) -> Statistics:
        call, picked = self.call(y, labels), y.gather(1, labels)[:, 0]
        if torch.is_grad_enabled():
            table, top, rest = engines.evaluate(call), picked, picked
        else:
            table, top, rest, *_ = engines.forward(call, self.engine)
            rest = rest if self.engine == "formula" else rest * rest  # Kernels save its root.
        found = softmax.Columns(*table.unbind(1))
        return Statistics(
            found.log_prob, picked.to(table.dtype), found.log_sum_exp, found.entropy,
            found.surprise, found.argmax.long() - 1, top.flatten(), -rest.flatten().log1p(),
        )  # fmt: skip

    def pullback(
        self, blocks: Sequence[Tensor], upstream: Sequence[Any], spare: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """Another chunk's matmul may round otherwise, so nothing of the forward pass is used."""
        (y, labels), g, passes = blocks, Statistics(*upstream), Passes(HOST, self.engine)
        with torch.no_grad():
            call = self.call(y, labels, g.entropy is not None, g.surprise is not None)
            table, *saved = passes.forward(call)
            zeros = table.new_zeros(len(y))
            columns = softmax.Columns(g.log_prob, g.entropy, g.log_sum_exp, None, None, g.surprise)
            table = torch.stack([zeros if column is None else column for column in columns], 1)
            rooms = [y.detach() if spare else True, None, None, None]
            dy = passes.backward(call, saved, table, rooms)[0]
            if g.picked is not None:
                dy.scatter_add_(1, labels, g.picked[:, None].to(dy.dtype))
        return [(y, dy)]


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


def applies(node: Node) -> bool:
    return checks.dtype_of(node.meta) in checks.FLOATS and node.classes <= MOST_CLASSES


_VALUES, _GRAPH = 1, 2  # how much is known of a row


def _remember(node: Node, rows: Tensor, found: Statistics, level: int) -> None:
    """With their graph, so that autograd adds up what later questions send to them."""
    count = math.prod(node.tokens)
    with torch.inference_mode(False), torch.enable_grad():
        blank = Statistics(*(a.new_zeros(count) for a in found))
        levels, kept = node.known.get("statistics", (torch.zeros(count, device="cpu"), blank))
        last = torch.full((count,), -1, device="cpu").scatter_reduce_(
            0, rows, torch.arange(len(rows), device="cpu"), "amax"
        )
        new = (last >= 0) & (levels < level)
        places, taken = (a.to(node.device) for a in (new.nonzero()[:, 0], last[new]))
        kept = Statistics(
            *(a.index_copy(0, places, b[taken]) for a, b in zip(kept, found, strict=True))
        )
        node.known["statistics"] = levels.masked_fill(new, level), kept


def _level(node: Node, rows: Tensor) -> Tensor:
    return node.known["statistics"][0][rows] if "statistics" in node.known else rows * 0


def remembered(node: Node, rows: Tensor) -> Statistics | None:
    """Those of a `stripped` node, if they have been found."""
    if not _level(node, rows).all():
        return None
    rows = rows.to(node.device, copy=True)
    return Statistics(*(a[rows] for a in node.known["statistics"][1]))


def _swept(node: Node, rows: Tensor, labels: Tensor | None) -> Statistics:
    def known(job: sweep.Job) -> Statistics | None:
        with torch.no_grad():
            before = remembered(node, rows)
        if before is None or labels is None:
            return before
        if not job.program.by_element:
            return None
        # At the top, where a dot product's rounding would show, the matmul's own result stands.
        is_top, picked = labels == before.argmax, sweep.pick(job, labels).to(before.top.dtype)
        log_prob = before.top_log_prob + (picked - before.top).masked_fill(is_top, 0.0)
        return before._replace(log_prob=log_prob, picked=before.top.where(is_top, picked))

    probe = torch.empty((0, 0), dtype=node.meta.dtype, device=node.device)
    engine = routes.engine_for(choice.name, Call(softmax.OP, (probe,), None))
    given = (
        torch.zeros(len(rows), dtype=torch.long, device=node.device) if labels is None else labels
    )
    found = Statistics(*ask(_Kernels(engine), [node], rows, given, known=known))
    _remember(node, rows, found, _GRAPH if torch.is_grad_enabled() else _VALUES)
    return found


def statistics(node: Node, rows: Tensor, labels: Tensor | None = None) -> Statistics:
    """Without `labels`, the first two mean nothing."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.requires_grad):
        node, rows = stripped(node, rows)
        if labels is not None:
            return _swept(node, rows, labels)
        missing = rows[_level(node, rows) < (_GRAPH if torch.is_grad_enabled() else _VALUES)]
        if len(missing):
            _swept(node, missing.unique(), None)
        return remembered(node, rows)  # type: ignore[return-value]
