"""Run reductions over their rows. In backward, those about the same logits share each chunk."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dloss.core import usage
from dloss.cpu.memory import return_free_memory
from dloss.heads import chunks
from dloss.heads.projection import loss_scale
from dloss.torch import namespace as xp
from dloss.torch import routes
from dloss.torch.deferred.inputs import TILE, Input, Logits, input_of
from dloss.torch.deferred.programs import Program, Read
from dloss.torch.deferred.sources import outside_inference, warn
from dloss.torch.host import HOST, sent

_CPU_ROWS = 1024  # in a chunk. Its matmuls are no faster with more.
Sums = dict[object, list[Any]]  # the gradients of each source's tensors


class Reduction:
    in_place = False  # whether it makes nothing as large as its blocks
    is_summed = False  # whether its results are the sums of its values over the rows

    def __init__(self, function: Callable[..., Sequence[Tensor]], is_summed: bool = False) -> None:
        self.function, self.is_summed = function, is_summed

    def prepare(self, program: Program) -> Program:
        """The program that it wants run."""
        return program

    def values(self, *blocks: Tensor) -> Sequence[Tensor]:
        """For each row, from a block of each of the program's results."""
        return self.function(*blocks)

    def reach(self, upstream: Sequence[Any]) -> Tensor | None:
        """A bound on the gradients of the logits and of every step, if it knows one."""
        return None

    def joins(self, other: "Reduction", upstream: Sequence[Any]) -> bool:
        """Whether the other's `pullback` can take this upstream gradient too, on the same rows."""
        return False

    def pullback(
        self, blocks: Sequence[Tensor], upstream: Sequence[Any], spare: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """Tensors in the graph of `blocks`, with their gradients. A `spare` block may take one."""
        pairs = zip(self.values(*blocks), upstream, strict=True)
        return [(value, g) for value, g in pairs if g is not None]


@dataclass(eq=False)
class Job:
    reduction: Reduction
    program: Program
    tensors: dict[object, tuple[Any, ...]]  # of each source
    upstream: Sequence[Any] = ()
    sums: Sums | None = None  # once it has been swept, with those of the jobs beside it

    @property
    def in_place(self) -> bool:
        return self.reduction.in_place and not self.program.steps


def plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _walk(inputs: Sequence[Input], count: int, in_place: bool) -> Iterator[slice]:
    """The rows of each block, while the inputs hold its chunk."""
    projected = [each for each in inputs if each.read.is_head]
    heads, cpu = [each.head for each in projected], projected[0].a.is_cpu
    wanted = [[a is not None for a in (*(each.sums or ()), None, None)] for each in projected]
    overhead = sum(map(chunks.Head.overhead, heads, wanted))
    features = sum(head.x.shape[-1] for head in heads)
    most = chunks.most_tokens(chunks.row_bytes(heads), features, cpu, overhead)
    most = min(most - most % TILE or most, _CPU_ROWS if cpu else most)
    size = max(1, -(-count // max(1, -(-count // most))))
    step = size if in_place and isinstance(projected[0], Logits) else chunks.block(heads[0], size)
    for chunk in chunks.cuts(count, size):
        if cpu and chunk.start and not in_place:
            return_free_memory()  # The last chunk's blocks have been freed.
        for each in inputs:
            each.begin(chunk)
        for cut in chunks.cuts(chunk.stop - chunk.start, step):
            yield slice(chunk.start + cut.start, chunk.start + cut.stop)
        for each in inputs:
            each.end()


def _without_autocast(job: Job) -> torch.autocast:
    """The steps were recorded after its casts."""
    return torch.autocast(job.tensors[job.program.reads[0].key][0].device.type, enabled=False)


@torch.no_grad()
def forward(job: Job) -> list[Tensor]:
    inputs = [input_of(read, job.tensors[read.key]) for read in job.program.reads]
    count, results = job.program.rows, list[Tensor]()
    with _without_autocast(job), usage.uncounted():
        for cut in _walk(inputs, count, job.in_place):
            values = job.reduction.values(*job.program.run([each.block(cut) for each in inputs]))
            if job.reduction.is_summed:
                sums = [a.sum(0) for a in values]
                results = list(map(torch.add, results, sums)) if results else sums
                continue
            results = results or [a.new_empty((count, *a.shape[1:])) for a in values]
            for result, value in zip(results, values, strict=True):
                result[cut] = value
    return results


def _due(job: Job) -> Tensor:
    """The rows that have an upstream gradient. Finding them would wait for any other device."""
    count, given = job.program.rows, [g for g in job.upstream if g is not None]
    if job.reduction.is_summed or not (count and given[0].is_cpu):
        return torch.arange(count, device="cpu")
    return torch.cat([g.reshape(count, -1) != 0 for g in given], 1).any(1).nonzero()[:, 0]


def _first_head(job: Job) -> Any:
    reads = job.program.reads
    heads = [i for i, read in enumerate(reads) if read.is_head]
    return reads[min(heads, key=lambda i: i not in job.program.live)]


def _parts(jobs: Sequence[Job]) -> Iterator[dict[Job, Tensor]]:
    """Sets of jobs, each with its own rows, that are the same rows of one head."""
    by_head: dict[object, dict[Job, Tensor]] = {}
    for job in jobs:
        due, head = _due(job), _first_head(job)
        rows = head.rows[due]
        if len(rows.unique()) < len(rows):
            yield {job: due}
        elif len(rows):
            tokens = len(job.tensors[head.key][0])
            own = torch.full((tokens,), -1, device="cpu").index_copy_(0, rows, due)
            by_head.setdefault(head.key, {})[job] = own
    for places in by_head.values():
        group = torch.zeros_like(next(iter(places.values())))
        for own in places.values():  # Rows stay in one group while the same jobs have them.
            group = (2 * group + (own >= 0)).unique(return_inverse=True)[1]
        for rows in group.argsort(stable=True).split(group.bincount().tolist()):
            if part := {job: own[rows] for job, own in places.items() if own[rows[0]] >= 0}:
                yield part


def _rows_of(g: Tensor, rows: Tensor) -> Tensor:
    """A sum's upstream gradient is the same for every row, and stays one row in memory."""
    return g[sent(rows, g.device)] if g.stride(0) else g[: len(rows)]


def _sweep(part: dict[Job, Tensor], sums: Sums) -> None:
    inputs: list[Input] = []

    def place(job: Job, read: Read, live: bool) -> int:
        read = read._replace(rows=read.rows if read.rows is None else read.rows[part[job]])
        found = next((i for i, each in enumerate(inputs) if each.read.equals(read)), len(inputs))
        if found == len(inputs):
            inputs.append(input_of(read, job.tensors[read.key]))
        inputs[found].sums = sums[read.key] if live else inputs[found].sums
        return found

    places, upstreams = {}, {}
    for job, rows in part.items():
        places[job] = [
            place(job, r, i in job.program.live) for i, r in enumerate(job.program.reads)
        ]
        upstreams[job] = [g if g is None else _rows_of(g, rows) for g in job.upstream]
    for job, other in itertools.permutations(part, 2):
        both = job in upstreams and other in upstreams and places[job][:-1] == places[other][:-1]
        if both and job.reduction.joins(other.reduction, upstreams[job]):
            upstreams[other] = list(map(plus, upstreams.pop(job), upstreams[other]))
    live = [each for each in inputs if each.sums]
    in_place = len(upstreams) == 1 and all(job.in_place for job in upstreams)
    for cut in _walk(inputs, len(rows), in_place):
        blocks = [each.block(cut).detach().requires_grad_(bool(each.sums)) for each in inputs]
        pairs = []
        with torch.enable_grad():
            for job in upstreams:
                own = enumerate(blocks[i] for i in places[job])
                results = job.program.run(
                    [a if i in job.program.live else a.detach() for i, a in own]
                )
                upstream = [g if g is None else g[cut] for g in upstreams[job]]
                pairs += job.reduction.pullback(results, upstream, in_place)
        leaves = [a for a in blocks if a.requires_grad]
        for each, gradient in zip(live, _gradients(pairs, leaves), strict=True):
            each.take(cut, gradient)


def _gradients(pairs: Sequence[Any], leaves: Sequence[Tensor], **how: bool) -> Sequence[Any]:
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs:
        return [None] * len(leaves)
    outputs, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, upstream, allow_unused=True, **how)


@torch.enable_grad()
def _add_whole(job: Job, sums: Sums, create_graph: bool) -> None:
    """On all the rows at once. A source may depend on another, so each stands in by a view."""
    tensors: dict[object, Any] = {
        key: [a if a is None else a.view_as(a) for a in own] for key, own in job.tensors.items()
    }
    reads, live = job.program.reads, job.program.live
    blocks = [input_of(read, tuple(tensors[read.key])).plain(slice(None)) for read in reads]
    results = job.program.run([a if i in live else a.detach() for i, a in enumerate(blocks)])
    keys = dict.fromkeys(reads[i].key for i in live)
    places: list[Any] = [
        (key, i) for key in keys for i, total in enumerate(sums[key]) if total is not None
    ]
    pairs = Reduction.pullback(job.reduction, results, job.upstream, False)
    found = _gradients(pairs, [tensors[key][i] for key, i in places], create_graph=create_graph)
    for (key, i), gradient in zip(places, found, strict=True):
        sums[key][i] = plus(sums[key][i], gradient)


def _zeros(a: Tensor | None) -> Tensor | None:
    if a is None or not a.requires_grad:
        return None
    new = a.new_empty(a.shape, dtype=torch.promote_types(a.dtype, torch.float32))
    return (HOST.new_gradient(new) if a.is_cpu else new).zero_()


def _loss_scale(jobs: Sequence[Job]) -> Tensor | None:
    if not any(job.tensors[_first_head(job).key][0].dtype == torch.float16 for job in jobs):
        return None
    bounds: list[Any] = [job.reduction.reach(job.upstream) for job in jobs if job.program.rows]
    return loss_scale(xp, sum(bounds)) if bounds and all(b is not None for b in bounds) else None


@outside_inference()
def backward(jobs: Sequence[Job]) -> Sums:
    """The sums of their gradients, in float32 or wider."""
    sums: Sums = {}
    for job in jobs:
        for key in {job.program.reads[i].key for i in job.program.live} - sums.keys():
            sums[key] = [_zeros(a) for a in job.tensors[key]]
    with _without_autocast(jobs[0]), usage.uncounted():
        given = (g for job in jobs for g in job.upstream if g is not None)
        if torch.is_grad_enabled() or not all(map(routes.is_concrete, given)):
            warn(
                "dloss computes all the logits of a deferred tensor, for a backward pass "
                "that has create_graph=True or is batched"
            )
            for job in jobs:
                _add_whole(job, sums, torch.is_grad_enabled())
            return sums
        if (scale := _loss_scale(jobs)) is not None:
            for job in jobs:
                job.upstream = [g if g is None else g * scale for g in job.upstream]
        for part in _parts(jobs):
            _sweep(part, sums)
        for total in () if scale is None else itertools.chain(*sums.values()):
            if total is not None:
                total /= scale
    return sums
