"""Put a question in autograd's graph, so that all those about a head share one backward sweep.

A question's backward pass computes nothing. It hands its job to each of its sources, as the
gradient of the source's ticket. Autograd adds those up like any gradients, and the source's own
backward pass then sweeps for all the jobs that it has been given.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch import private
from dloss.torch.deferred import sweep
from dloss.torch.deferred.nodes import Node
from dloss.torch.deferred.programs import lower
from dloss.torch.deferred.sources import Source
from dloss.torch.deferred.sweep import Job, Question


class _Owed(Tensor):
    """Jobs that add up to a longer list of them. To anything else it is 0."""

    jobs: list[Job]

    @staticmethod
    def __new__(cls: type, jobs: list[Job], device: torch.device) -> "_Owed":
        self: Any = private.new_wrapper(cls, (), dtype=torch.float32, device=device)
        self.jobs = jobs
        return self

    @classmethod
    @private.outside_graph
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owed = [a for a in args if isinstance(a, _Owed)]
        if op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.detach):
            return _Owed([job for a in owed for job in a.jobs], owed[0].device)
        zero = torch.zeros((), device=owed[0].device)
        return op(*[zero if isinstance(a, _Owed) else a for a in args], **kwargs or {})


class _Ticket(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: object, *tensors: Any) -> Tensor:
        ctx.key = key
        ctx.set_materialize_grads(False)
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        jobs, totals = [] if upstream[0] is None else upstream[0].jobs, [None] * 3
        if fresh := [job for job in jobs if job.sums is None]:
            sums = sweep.backward(fresh)
            for job in fresh:
                job.sums, job.tensors, job.upstream = sums, {}, ()
        for parts in filter(None, (job.sums.pop(ctx.key, None) for job in jobs)):
            totals = [b if a is None else a + b for a, b in zip(totals, parts, strict=False)]
        return None, *totals[: len(ctx.needs_input_grad) - 1]


def _ticket(source: Source) -> Tensor:
    if source.ticket is None:
        source.ticket = _Ticket.apply(source.key, *source.tensors)
    return source.ticket


class _Ask(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, values: Sequence[Tensor], *tickets: Tensor) -> Any:
        ctx.how = job.question, job.program, {key: len(own) for key, own in job.tensors.items()}
        ctx.devices = [ticket.device for ticket in tickets]
        ctx.save_for_backward(*itertools.chain(*job.tensors.values()))
        ctx.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if all(g is None for g in upstream):
            return (None,) * len(ctx.needs_input_grad)
        (question, program, counts), saved = ctx.how, iter(ctx.saved_tensors)
        tensors = {key: tuple(itertools.islice(saved, count)) for key, count in counts.items()}
        job = Job(question, program, tensors, upstream)
        return None, None, *[_Owed([job], device) for device in ctx.devices]


def ask(
    question: Question, nodes: Sequence[Node], rows: Tensor, *each: Tensor,
    known: Callable[[Job], Sequence[Tensor] | None] | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """The question's values for these `rows` of the nodes, and a row of `each` for each of them.

    If they are `known`, only their gradients take a sweep.
    """
    program, sources = lower(nodes, rows, each)
    job = Job(question, program, {key: source.read() for key, source in sources.items()})
    values = (known and known(job)) or sweep.forward(job)
    live = dict.fromkeys(program.reads[i].key for i in sorted(program.live))
    for head in (head for node in nodes for head in node.heads):
        head.report.answered = True
        head.report.bypassed |= head.key in live
    return _Ask.apply(job, values, *[_ticket(sources[key]) for key in live]) if live else values
