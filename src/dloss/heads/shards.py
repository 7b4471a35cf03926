"""A head whose classes are spread over processes, which exchange a few numbers a token.

Each runs the row function's kernels on its own logits. The compiler cuts those wherever a step
needs a reduction over all the classes, and the processes merge their parts of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dloss.compiler.rowwise.schedule import exchanges
from dloss.compiler.rowwise.spec import NUMBER, ROW
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays, Call
from dloss.core.primitives import Array, Namespace, arange, cast
from dloss.heads.engines import Passes


class Whole:
    """All the classes, on one process."""

    first = 0  # of its classes

    def own(self, a: Array) -> Array:
        """Its part of an array whose last axis has every class."""
        return a

    def summed(self, a: Array) -> Array:
        """The sum of every process's array."""
        return a

    def engine(self, local: Any) -> Any:
        """One that takes calls of its own logits, and gives the results for whole rows."""
        return local


class Part(Whole):
    """The options tell of all `classes`, of which this process holds `width` from `first` on, and
    no process more than `widest`. Their `gather` stacks an array of every process."""

    def __init__(self, xp: Namespace, options: Any) -> None:
        self.xp, self.options, self.first = xp, options, options.first

    def own(self, a: Array) -> Array:
        return a[..., self.first : self.first + self.options.width]

    def gathered(self, a: Array) -> Array:
        return cast(self.xp, self.options.gather(a), self.xp.float64)

    def summed(self, a: Array) -> Array:
        return cast(self.xp, self.xp.sum(self.gathered(a), axis=0), a.dtype)

    def engine(self, local: Any) -> Any:
        return _Exchanging(local, self)


def of(xp: Namespace, options: Any) -> Whole:
    return Part(xp, options) if hasattr(options, "gather") else Whole()


def _merged(xp: Namespace, op: str, parts: Array, maxima: Array) -> Array:
    """A reduction, from the shards' `parts` [processes, rows]. A `root` is relative to its shard's
    maximum and leaves that out, as `compiler/rowwise/lowering.py` explains."""
    if op != "root":
        return xp.max(parts, axis=0) if op in ("max", "row_max") else xp.sum(parts, axis=0)
    largest = xp.max(maxima, axis=0)
    is_other = arange(xp, len(parts), parts)[:, None] != xp.argmax(maxima, axis=0)
    gaps = xp.where(maxima == largest, 0.0, maxima - largest)
    return xp.sqrt(xp.sum((parts * parts + is_other) * xp.exp(gaps), axis=0))


class _Exchanging(NamedTuple):
    """`Passes` whose forward pass saves every reduction that it has merged."""

    local: Passes
    shard: Part

    def _run(self, call: Call, value: Array, saved: Arrays, g: Array, out: Sequence[Any]) -> Arrays:
        """Forward into `value`, or backward from `g`."""
        (op, arrays, options), (framework, name), shard = call, self.local, self.shard
        xp, work, spec = framework.xp, work_dtype(*arrays), options.described
        spec = spec._replace(roles=spec.roles + NUMBER * 2)
        options = options._replace(given=(*options.given, shard.first, shard.options.classes))
        wanted = tuple([i for i, buffer in enumerate(out) if buffer is not None])
        rounds = exchanges(spec.mathematics(), work, wanted)
        done, saved = len(exchanges(spec.mathematics(), work, ())) if wanted else 0, list(saved)

        def launch(exchanged: int, state: Arrays) -> None:
            own = options._replace(described=spec._replace(exchanged=exchanged))
            if wanted:
                self.local.backward(Call(op, arrays, own), state, g, out)
            elif name == "triton":
                op.gpu.forward(framework, Call(op, arrays, own), [value, *state])
            else:
                op.cpu.forward(framework, arrays, [value, *state], own)

        for k, each in enumerate(rounds[done:], done):
            own = framework.new(arrays[0], (len(each), len(arrays[0])), work)
            launch(k, [*saved, *own])
            parts = xp.moveaxis(shard.gathered(own), 1, 0)
            for (reduction, place), part in zip(each, parts, strict=True):
                saved.append(cast(xp, _merged(xp, reduction, part, parts[place]), own.dtype))
        launch(len(rounds), saved)
        return saved

    def forward(self, call: Call) -> list[Array]:
        value = self.local.framework.new_value(call)
        return [value, *self._run(call, value, (), None, ())]

    def backward(self, call: Call, saved: Arrays, g: Array, out: Sequence[Any]) -> list[Any]:
        gradients = self.local.buffers(call, out)
        self._run(call, None, saved, g, gradients)
        for gradient, role in zip(gradients, call.options.described.roles, strict=False):
            if gradient is not None and role == ROW and self.shard.first:
                gradient[...] = 0  # Each process has found all of it, and theirs are added up.
        return gradients

    def both(self, call: Call, g: Array, out: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        results = self.forward(call)
        return results, self.backward(call, results[1:], g, out)
