"""Run a linear loss's `Objective`, or any other function of a head's logits, as a sweep."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.operator import Arrays, Call, Operator
from dloss.core.primitives import divide
from dloss.heads.linear import is_by_token, matrix
from dloss.heads.objective import Tile
from dloss.jax import bridge
from dloss.jax.linear import native, primitive
from dloss.jax.linear.sweep import CLASSES, Body, Names, Sweep, retyped, varying, zeros
from dloss.jax.passes import split_numbers, with_numbers
from dloss.jax.primitives import product
from dloss.jax.settings import always_jit, numpy_promotion, with_shardings_inferred

# Of a chunk's logits, XLA holds them, their gradient and a transposed copy; and about twice that
# if they go through more than one operator.
_COPIES, MOST_COPIES = 3, 6


def project(x: jax.Array, weight: jax.Array, bias: Any, matmul: str, dtype: Any) -> jax.Array:
    """A chunk's logits. float16 is widened, since it has too little range for their gradient."""
    matmul = "float32" if matmul == "float16" else matmul
    operands = x.astype(matmul), matrix(jnp, weight).astype(matmul)
    z = jnp.einsum("nd,cd->nc", *operands, preferred_element_type=dtype)
    return z if bias is None else z + bias.reshape(1, -1).astype(dtype)


def _names(
    place: str, shape: Sequence[int], tokens: Names, classes: int, axis: int | None
) -> Names:
    """Its `axis` is taken for that of the `classes` if it has their size. A mistake is harmless."""
    others = [f"{place}_{k}" for k in range(len(tokens), len(shape))]
    if others and axis is not None and shape[axis] == classes:
        others[axis] = CLASSES
    return (*tokens, *others)


def sweep_of(
    body: Body, arrays: Arrays, heads: int, by_token: Collection[int], copies: int,
    chunk: int | None,
) -> Sweep:  # fmt: skip
    """For a `body` that gives results for each token, and holds so many `copies` of each head's
    logits. The `arrays` begin with each head's features, weight and bias, and may be None."""
    shape, classes, count = arrays[0].shape[:-1], arrays[1].shape[0], len(arrays)
    tokens = tuple(f"token{k}" for k in range(len(shape)))
    class_axes = dict(enumerate([None, 0, 0] * heads))
    inputs, types = {}, {}
    for i, a in enumerate(arrays):
        if a is not None:
            own = tokens if i in by_token else ()
            inputs[i] = _names(f"in{i}", a.shape, own, classes, class_axes.get(i, -1))
            types[i] = retyped(jax.typeof(a), (1, *a.shape[len(own) :]) if own else a.shape)

    def whole(*given: jax.Array) -> Sequence[jax.Array]:
        return body(*map(dict(zip(inputs, given, strict=True)).get, range(count)))

    found = jax.make_jaxpr(whole)(*types.values()).out_avals
    spec = jax.typeof(arrays[0]).sharding.spec[:-1]
    results = tuple(retyped(r, (*shape, *r.shape[1:]), spec=spec) for r in found)
    outputs = tuple(_names(f"out{i}", r.shape, tokens, classes, -1) for i, r in enumerate(results))
    wide = jnp.dtype(checks.work_dtype(*arrays[: 3 * heads])).itemsize
    logit_bytes = copies * wide * heads * math.prod(arrays[1].shape[1:-1])
    width = sum(arrays[3 * i].shape[-1] for i in range(heads))
    return Sweep(whole, tokens, tuple(inputs.values()), outputs, results, logit_bytes, width, chunk)


def alike(arrays: Arrays) -> list[Any]:
    """Inside `shard_map`, a replicated array's gradient is then summed once, after the loop."""
    types = [jax.typeof(a) for a in arrays if a is not None]
    return [None if a is None else varying(a, types) for a in arrays]


class _Engine(NamedTuple):
    """What an objective runs its operator on. JAX differentiates that, so nothing is saved."""

    backend: str

    def forward(self, call: Call) -> list[jax.Array]:
        is_flat = len(call.options.described.results) > 1
        return [bridge.run(call, backend=self.backend, kept=(-1,) if is_flat else None)]


class _Loss(NamedTuple):
    """All that is static in a call. Its `arrays` are the operator's, and then its numbers."""

    op: Operator
    options: Any
    numbers: tuple[str, ...]
    backend: str

    def objective(self, arrays: Arrays) -> Any:
        own = arrays[: len(self.op.arrays)]
        work, given = checks.work_dtype(*own), zip(self.numbers, arrays[len(own) :], strict=True)
        options = with_numbers(self.options, dict(given), work)
        with numpy_promotion():
            return self.op.formula.objective(jnp, own, options, jnp.dtype(work))

    def terms(self, *chunk: Any) -> list[jax.Array]:
        """The unreduced loss of a chunk."""
        objective, options = self.objective(chunk), self.options
        logits = []
        for i, name in enumerate(("matmul", "teacher_matmul")[: objective.heads]):
            (x, weight, bias), matmul = chunk[3 * i : 3 * i + 3], getattr(options, name)
            logits.append(project(objective.features(x), weight, bias, matmul, objective.dtype))
        with numpy_promotion():
            tile = Tile(slice(0, x.shape[0]))
            values, *_ = objective.forward(_Engine(self.backend), logits, tile)
            losses = objective.masked(objective.losses(values))
        if objective.valid is not None:  # An upstream gradient of 0 must mask a bad label's NaN.
            losses = product(losses, objective.valid) + 0 * objective.valid
        unreduced = self.op.results(
            chunk[: len(self.op.arrays)], options._replace(reduction="none")
        )
        return [losses.reshape(unreduced[0].shape)]

    def divisor(self, by_token: Collection[int], *arrays: Any) -> jax.Array:
        """A mean's, token by token: joining sharded axes would gather the labels."""

        def one(*own: Any) -> Any:
            own = tuple(
                a[None] if a is not None and i in by_token else a for i, a in enumerate(own)
            )
            return jnp.asarray(self.objective(own).count(), float)

        for _ in arrays[0].shape[:-1]:
            one = jax.vmap(one, [0 if i in by_token else None for i in range(len(arrays))])
        return one(*arrays).sum()


@always_jit(statics=1)
def _run(loss: _Loss, *arrays: Any) -> jax.Array:
    options, alone = loss.options, arrays[0].ndim == 1
    objective = loss.objective(jax.tree.map(lambda a: zeros(jax.typeof(a)), arrays))
    named = enumerate(zip(loss.op.arrays, arrays, strict=False))
    by_token = [i for i, (name, a) in named if is_by_token(name, a, arrays[0], options)]
    arrays = tuple(
        a[None] if alone and a is not None and i in by_token else a
        for i, a in enumerate(alike(arrays))
    )
    copies = MOST_COPIES if objective.by_blocks else _COPIES
    sweep = sweep_of(loss.terms, arrays, objective.heads, by_token, copies, options.chunk)
    sweep.native = native.of(loss.op, options, loss.numbers, loss.backend, arrays)
    floats = [a is not None and jnp.issubdtype(a.dtype, jnp.floating) for a in arrays]
    formula: Any = loss.op.formula
    column = formula.column(options, floats) if formula.column else None
    if options.reduction == "none" or (formula.column and column is None):
        (terms,) = primitive.run(sweep, *jax.tree.leaves(arrays))
        if options.reduction == "sum":
            return terms.sum(range(terms.ndim - 1)).astype(options.dtype)
        return (terms[0] if alone else terms).astype(options.dtype)
    total = primitive.run_summed(sweep, column, *jax.tree.leaves(arrays))
    if options.reduction == "mean":
        count = with_shardings_inferred(functools.partial(loss.divisor, by_token), arrays, ())
        total = divide(jnp, total, count, math.nan)
    return total.astype(options.dtype)


def run(call: Call) -> jax.Array:
    """A linear loss's value, under any transformation and on any mesh."""
    options, numbers = split_numbers(call.options)
    bridge.check_indices(call)
    bridge.count(call, choice.name)
    return _run(
        _Loss(call.op, options, tuple(numbers), choice.name), *call.arrays, *numbers.values()
    )
