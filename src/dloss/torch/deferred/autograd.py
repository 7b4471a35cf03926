"""Put a reduction in autograd's graph.

Its backward pass only queues a job, so that all reductions of one head share one recomputation of
its logits. The job travels as the gradient of each source's ticket, a scalar that stands for the
source. Autograd adds those up like any gradients, and the ticket's backward pass runs them all.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dloss.torch import private
from dloss.torch.deferred import sweep
from dloss.torch.deferred.nodes import Node
from dloss.torch.deferred.programs import lower
from dloss.torch.deferred.sources import Source
from dloss.torch.deferred.sweep import Job, Reduction


class _Jobs(Tensor):
    """Jobs that add up to a longer list of them. To anything else it is 0."""

    jobs: list[Job]

    @staticmethod
    def __new__(cls: type, jobs: list[Job], device: torch.device) -> "_Jobs":
        self: Any = private.new_wrapper(cls, (), dtype=torch.float32, device=device)
        self.jobs = jobs
        return self

    @classmethod
    @private.outside_graph
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owed = [a for a in args if isinstance(a, _Jobs)]
        if op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.detach):
            return _Jobs([job for a in owed for job in a.jobs], owed[0].device)
        zero = torch.zeros((), device=owed[0].device)
        return op(*[zero if isinstance(a, _Jobs) else a for a in args], **kwargs or {})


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
            totals = list(map(sweep.plus, totals, parts))
        return None, *totals[: len(ctx.needs_input_grad) - 1]


def _ticket(source: Source) -> Tensor:
    if source.ticket is None:
        source.ticket = _Ticket.apply(source.key, *source.tensors)
    return source.ticket


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, values: Sequence[Tensor], *tickets: Tensor) -> Any:
        ctx.how = job.reduction, job.program, {key: len(own) for key, own in job.tensors.items()}
        ctx.devices = [ticket.device for ticket in tickets]
        ctx.save_for_backward(*itertools.chain(*job.tensors.values()))
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if all(g is None for g in upstream):
            return (None,) * len(ctx.needs_input_grad)
        (reduction, program, counts), saved = ctx.how, iter(ctx.saved_tensors)
        tensors = {key: tuple(itertools.islice(saved, count)) for key, count in counts.items()}
        if reduction.is_summed:
            upstream = tuple(g if g is None else g.expand(program.rows, *g.shape) for g in upstream)
        job = Job(reduction, program, tensors, upstream)
        return None, None, *[_Jobs([job], device) for device in ctx.devices]


def reduce_rows(
    reduction: Reduction, node: Node, rows: Tensor, *each: Tensor,
    known: Sequence[Tensor] | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """The reduction's values for these `rows` of the node, and a row of `each` for each of them.

    If they are `known`, only their gradients take a sweep.
    """
    program, sources = lower(node, rows, *each)
    program = reduction.prepare(program)
    job = Job(reduction, program, {key: source.tensors for key, source in sources.items()})
    values = known or sweep.forward(job)
    live = dict.fromkeys(program.reads[i].key for i in sorted(program.live))
    return _Reduce.apply(job, values, *[_ticket(sources[key]) for key in live]) if live else values
