"""The two passes of a linear loss, as `core.engines` calls them.

A reduced loss's gradients are its upstream gradient times something that the forward pass can make
while it has the logits. Making them there, speculatively, takes three matmuls instead of four. They
wait in float32, so a loss scale reaches them before they are rounded. Where all the logits are
smaller than that, they wait instead. The first backward pass takes over what waits; any other
sweeps again, as it does when each token has an upstream gradient of its own.
"""

import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from dloss.core import checks, usage
from dloss.core.operator import Arrays, Call, Framework, Operator, Result, replaced
from dloss.core.primitives import Array, cast, device
from dloss.heads import chunks
from dloss.heads.linear import dtype_in
from dloss.heads.objective import Objective
from dloss.heads.sweep import KERNELS, ChooseMatmul, Saved, Sweep

# The option `ahead` has a bit for each array whose gradient is speculative, or else only this one.
KEEP_LOGITS = 1 << 15
BLOCKS = "blocks"  # the engine that sweeps without kernels
_BLOCK = 2**20  # elements that a CPU scales and rounds at a time, which needs a copy
_waiting: weakref.WeakSet[Saved] = weakref.WeakSet()
_lock = threading.Lock()


def _bit(i: int) -> int:
    return 1 << i if 1 << i < KEEP_LOGITS else 2 << i


def speculated(options: Any, arrays: Arrays) -> list[bool]:
    return [bool(options.ahead & _bit(i)) for i in range(len(arrays))]


def _sum_dtype(arrays: Arrays, i: int) -> str:
    return checks.work_dtype(*arrays[i - i % 3 :][:3])


def _finished(
    framework: Framework, engine: str, total: Array, g: Array, like: Array, owned: bool
) -> Array:
    """total·g, in the dtype and the layout of `like`."""
    xp, is_wide = framework.xp, g is None or g.dtype == total.dtype
    if (
        engine == "triton"
        and total.ndim
        and g is not None
        and not (g.ndim or owned and total.dtype == like.dtype)
    ):
        return xp.multiply(total, g, out=framework.empty_like(like))  # It widens g as it reads.
    g = g if is_wide else cast(xp, g, total.dtype)
    g = None if engine == "cpu" and g is not None and not g.ndim and g == 1 else g
    if owned and total.dtype == like.dtype and chunks.is_dense(like):
        return total if g is None else xp.multiply(total, g, out=total)
    if engine == "cpu" and math.prod(like.shape) > _BLOCK:
        from dloss.cpu.kernel import copy

        copy(
            framework, total, g if g is None else xp.asarray(g), out := framework.new_gradient(like)
        )
        return out
    gradient = framework.empty_like(like)
    if g is None or not total.ndim:
        gradient[...] = total if g is None else total * g
        return gradient
    g, rows = xp.broadcast_to(g, total.shape), len(total)
    step = _BLOCK * rows // max(1, math.prod(total.shape)) if chunks.on_cpu(total) else rows
    for cut in chunks.cuts(rows, max(1, step)):
        xp.multiply(total[cut], g[cut], out=gradient[cut])
    return gradient


def _unit(objective: Objective, beside: Array) -> Array:
    """Each row's upstream gradient, if the loss's is 1. Without a reduction, a bad label's NaN
    waits for the true one, whose 0 would mask it."""
    xp = objective.xp
    if objective.is_plain_mean:
        shape = objective.tokens, *objective.columns
        return xp.broadcast_to(xp.reciprocal(objective.count()), shape)
    one = xp.ones((), dtype=objective.dtype, device=device(beside))
    if objective.options.reduction != "none":
        return objective.spread(one)
    return objective.masked(xp.broadcast_to(one, (objective.tokens, *objective.columns)))


def _may_wait(call: Call, state: Saved, due: Sequence[bool]) -> bool:
    """Claim the bytes that the forward pass would hold, unless these weights' waiting calls would
    then hold more than one sum of their gradients. A pipeline runs many forward passes before the
    first backward."""
    heads = chunks.heads_of(call.arrays, call.options)
    trained = [head for i, head in enumerate(heads) if due[3 * i + 1]]
    if not (trained and call.options.ahead):
        return True
    size = most = sum(head.sum_bytes for head in trained)
    if call.options.ahead == KEEP_LOGITS:
        size = heads[0].tokens * chunks.row_bytes(heads)
    # A weight that is cast or gathered for each call is known only by its shape.
    owner = [
        id(h.weight) if getattr(h.weight, "is_leaf", True) else h.weight.shape for h in trained
    ]
    key = device(trained[0].weight), *owner
    with _lock:
        if size + sum(other.claim[1] for other in _waiting if other.claim[0] == key) > most:
            return False
        state.claim = key, size
        _waiting.add(state)
    return True


def _new_state(call: Call) -> Saved:
    whole = call.options.ahead == KEEP_LOGITS
    return Saved(max(1, math.prod(call.arrays[0].shape[:-1])) if whole else 0)


def finished_value(objective: Objective, values: Array, call: Call) -> Array:
    xp, (shape, dtype, _) = objective.xp, call.op.value_of(call.arrays, call.options)
    # A view would keep callers from changing the loss in place.
    return xp.astype(xp.reshape(objective.value(values), shape), dtype_in(xp, dtype), copy=True)


def _count(call: Call, sweep: Sweep) -> None:
    first = sweep.heads[0]
    counter = usage.head(f"{usage.name_of(call)} {first.x.shape[-1]}→{first.width}")
    counter.calls += 1
    counter.fused += 1
    if sweep.saved.span or sweep.saved.size < first.tokens:  # Else one chunk is all the logits.
        counter.saved += first.tokens * chunks.row_bytes(sweep.heads)


@dataclasses.dataclass(frozen=True)
class Driver:
    formula: Any  # of the operator that has all the classes
    matmul: ChooseMatmul

    def plan(self, call: Call, due: Sequence[bool], fixed: bool = True) -> Call:
        """Have the forward pass make the `due` gradients, if it can without the upstream gradient.

        Without a reduction, it can only for features, and only with one loss for each token. But
        the logits may be kept, if their number is `fixed`.
        """
        op, arrays, options = call
        if fixed and chunks.keeps_logits(call, due):
            return Call(op, arrays, replaced(options, ahead=KEEP_LOGITS))
        places = [i for i, is_due in enumerate(due) if is_due]
        if self.formula.column and self.formula.column(options, due) is None:
            return call
        if options.reduction == "none":
            one_each = len(op.results(arrays, options)[0].shape) < arrays[0].ndim
            features = range(0, 3 * len(chunks.heads_of(arrays, options)), 3)
            if not (all(i in features for i in places) and (one_each or self.formula.column)):
                return call
        return Call(op, arrays, replaced(options, ahead=sum([_bit(i) for i in places])))

    def objective(self, framework: Framework, call: Call, engine: str) -> Objective:
        """A device with kernels has float64 too, for what there is one of for each token."""
        xp, (op, arrays, options) = framework.xp, call
        if op.check_indices and engine != "triton":
            indices = [a for a in arrays if a is not None and checks.dtype_of(a) in checks.INDICES]
            if engine == "cpu" or all(map(framework.can_read, indices)):
                op.check_indices(xp, *arrays, options)
        dtype = "float64" if engine in KERNELS else checks.work_dtype(*arrays)
        objective = self.formula.objective(xp, arrays, options, getattr(xp, dtype))
        objective.prepare_passes()
        return objective

    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Any]:
        """The value; then what waits for backward, in a dict unless `tensors` are needed."""
        arrays, options, state = call.arrays, call.options, _new_state(call)
        if call.op.arrays[-1] == "known" and arrays[-1] is not None:  # Only backward has work.
            value = framework.owned(arrays[-1])
            return [value] if tensors else [value, {"state": state}]
        ahead = speculated(options, arrays)
        due = ahead if any(ahead) else [getattr(a, "requires_grad", False) for a in arrays]
        with framework.for_formula():
            objective = self.objective(framework, call, engine)
            sweep = Sweep(framework, engine, self.matmul, call, objective, state, due)
            waits = tensors or _may_wait(call, state, due)
            if waits and any(ahead):
                for i, total in sweep.run(_unit(objective, arrays[0]), ahead).items():
                    dtype = getattr(framework.xp, _sum_dtype(arrays, i))
                    state.sums[i] = cast(framework.xp, total, dtype)
            else:
                state.logits = sweep.measure(keep=waits and options.ahead == KEEP_LOGITS)
            value = finished_value(objective, sweep.values(), call)
        _count(call, sweep)
        return (
            [value, *state.logits, *state.sums.values()] if tensors else [value, {"state": state}]
        )

    def reads_again(self, call: Call, saved: Sequence[Any]) -> bool:
        """Whether the first backward pass will compute the logits from the caller's arrays."""
        if not (saved and isinstance(saved[0], dict)):
            return not saved
        state, is_deferred = saved[0]["state"], call.op.arrays[-1] == "known"
        return not (state.sums or state.logits or (is_deferred and call.arrays[-1] is not None))

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Any], g: Array,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        arrays, options, ahead = call.arrays, call.options, speculated(call.options, call.arrays)
        owned = not saved or isinstance(saved[0], dict)
        state = saved[0]["state"] if saved and owned else _new_state(call)
        logits, made = state.take()
        if not owned and options.ahead == KEEP_LOGITS:
            logits = list(saved)
        elif not owned:
            made = dict(zip(itertools.compress(itertools.count(), ahead), saved, strict=True))
        # A sweep that stands in for the forward pass's must round as that would have.
        scaled = all(early for early, want in zip(ahead, wanted, strict=True) if want)
        with framework.for_formula():
            if any(want and i not in made for i, want in enumerate(wanted)):
                objective, made = self.objective(framework, call, engine), {}
                each = _unit(objective, g) if scaled else objective.spread(g)
                sweep = Sweep(framework, engine, self.matmul, call, objective, state, wanted)
                made = sweep.run(each, wanted, logits, owned or not logits, final=not scaled)
                owned = True
            del logits
            factor = g if scaled else None
            column = self.formula.column(options, ahead) if self.formula.column else None
            if scaled and options.reduction == "none":  # Each gradient is by token.
                each = self.objective(framework, call, engine).spread(g)
                each = each[:, column] if each.ndim > 1 else each
                factor = each.reshape(*arrays[0].shape[:-1], 1)
            elif scaled and column is not None:
                factor = g[column]
            return [
                _finished(framework, engine, made.pop(i), factor, a, owned) if want else None
                for i, (a, want) in enumerate(zip(arrays, wanted, strict=True))
            ]


def driven(op: Operator, driver: Driver, kind: type[Operator] = Operator, **changes: Any) -> Any:
    """`op` with these passes, as a `kind` of operator."""

    def results(arrays: Arrays, options: Any) -> list[Result]:
        ahead = itertools.compress(enumerate(arrays), speculated(options, arrays))
        sums = (
            [Result(tuple(a.shape), _sum_dtype(arrays, i)) for i, a in ahead]
            if options.ahead
            else []
        )
        heads = chunks.heads_of(arrays, options) if options.ahead == KEEP_LOGITS else []
        logits = [Result((head.tokens, head.columns), head.dtype) for head in heads]
        return [*op.results(arrays, options), *logits, *sums]

    fields: Any = {f.name: getattr(op, f.name) for f in dataclasses.fields(op) if f.init}
    complete = kind(
        **fields | {"results": results, "driver": driver, "value": op.value_of} | changes
    )
    complete.engines.add(BLOCKS)
    return complete
