"""Pointwise and rowwise losses on NumPy arrays."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dloss.compiler import calls
from dloss.compiler.rowwise import columns
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Call
from dloss.core.primitives import divide, total, unbroadcast
from dloss.heads import rowwise as of_head
from dloss.heads.linear import matrix
from dloss.numpy.bridge import Bound, as_array, as_floats
from dloss.numpy.linear import with_passes


def _bound(loss: Any) -> calls.Bound:
    """Of a `Loss` that is pointwise or rowwise. Lists and Python numbers take the dtype of the
    first array of floats, but for masks, labels and integers that it would round."""
    dtypes = [a.dtype for a in loss.arrays if isinstance(a, (np.ndarray, np.generic))]
    native = [dtype.newbyteorder("=") for dtype in dtypes]
    like = next((d for d in native if checks.dtype_name(d) in checks.FLOATS), np.dtype(float))

    def array(name: str, value: Any) -> Any:
        exact = calls.keeps_dtype(value, like, loss.may_be_label(name))
        return as_array(name, value, None if exact else like)

    named = itertools.zip_longest(loss.names[: len(loss.arrays)], loss.arrays, fillvalue="")
    given = [np.asarray(array(name, a)) if calls.is_number(a) else a for name, a in named]
    front = calls.Front(np, array, lambda number, dtype, _: np.asarray(number, dtype))
    with np.errstate(all="ignore"):
        return loss._replace(arrays=given).bind(front)


def bind(loss: Any) -> Bound:
    call, places, outputs = _bound(loss)
    if outputs is None:
        return Bound(call, places=places)
    return Bound(call, places=places, split=functools.partial(_split, outputs))


def _split(outputs: Any, value: np.ndarray) -> tuple[Any, Callable[[Any], np.ndarray]]:
    """The results, and the function that joins their upstream gradients into the value's."""
    parts = outputs.parts(np, value)
    with np.errstate(all="ignore"):
        results = outputs.results(np, parts)

    def join(upstream: Any) -> np.ndarray:
        names = outputs.names or ["the value"]
        given = upstream if outputs.names else {names[0]: upstream}
        if not (isinstance(given, Mapping) and set(given) <= set(names)):
            raise BadValue(f"the upstream gradient must be a dict with some of the keys {names}")
        g = np.zeros_like(value)
        for i, (name, own) in enumerate(zip(names, outputs.parts(np, g), strict=False)):
            if name in given:
                each = np.asarray(given[name], g.dtype)
                checks.check_shape(f"the upstream gradient of {name}", each, own.shape, "as it has")
                own[...] = divide(np, each, parts[outputs.counts[i]]) if outputs.counts else each
        return g

    return {name: a[()] for name, a in results.items()} if outputs.names else results[()], join


_ON_HEAD = with_passes(of_head.OP)


def bind_on_head(describe: Callable[[np.ndarray], Any], head: dict[str, Any]) -> Bound:
    """`head` has the input, the weight and the bias, by their names in the loss's `linear`."""
    x, weight, bias = as_floats(**head)
    shape, dtype = of_head.check(x, weight, bias)
    rows, places, outputs = _bound(describe(np.broadcast_to(np.zeros((), dtype), shape)))
    if not columns.has_columns(rows.options.spec(rows.arrays)):
        return _on_logits(describe, list(head), x, weight, bias, dtype)
    call = of_head.in_range(of_head.bind(np, rows, x, weight, bias))
    others = {name: i for name, i in places.items() if i}
    return Bound(
        call._replace(op=_ON_HEAD),
        places={name: i for i, name in enumerate(head)} | {k: i + 2 for k, i in others.items()},
        split=functools.partial(_split_columns, rows, outputs),
        pullbacks={k: functools.partial(_shaped, rows.arrays[i].shape) for k, i in others.items()},
    )


def _shaped(shape: tuple[int, ...], gradient: np.ndarray) -> np.ndarray:
    """For an array that was broadcast over the tokens, or lost their axes."""
    return (
        unbroadcast(np, gradient, shape) if gradient.ndim >= len(shape) else gradient.reshape(shape)
    )


def _on_logits(
    describe: Any, names: list[str], x: Any, weight: Any, bias: Any, dtype: str
) -> Bound:
    work = checks.promote("float32", dtype)
    features, classes = matrix(np, x).astype(work), weight.astype(work)
    z = features @ classes.T + (0 if bias is None else bias.astype(work))
    bound = bind(describe(z.reshape(*x.shape[:-1], len(weight)).astype(dtype)))
    pullbacks = (
        lambda dz: (dz.astype(work) @ classes).astype(x.dtype),
        lambda dz: (matrix(np, dz).astype(work).T @ features).astype(weight.dtype),
        lambda dz: total(np, matrix(np, dz).astype(work), 0).astype(bias.dtype),
    )
    places = dict(bound.places or {}) | dict.fromkeys(names[: 2 + (bias is not None)], 0)
    return bound._replace(places=places, pullbacks=dict(zip(names, pullbacks, strict=True)))


def _split_columns(rows: Call, outputs: Any, value: np.ndarray) -> tuple[Any, Callable[[Any], Any]]:
    """`_split` for a head's value, by way of the value that the call on `rows` would have."""
    spec, reduction = rows.options.spec(rows.arrays), rows.options.reduction
    with np.errstate(all="ignore"):
        parts = columns.results(np, value, spec, reduction)
    flat = parts[0] if len(parts) == 1 else np.concatenate([a.ravel() for a in parts])
    flat = np.asarray(flat, rows.options.dtype)
    results, join = (flat[()], np.asarray) if outputs is None else _split(outputs, flat)

    def join_columns(upstream: Any) -> np.ndarray:
        g = join(upstream)
        checks.check_array("the upstream gradient", g, checks.NUMBERS)
        checks.check_shape("the upstream gradient", g, flat.shape, "the shape of the value")
        each = list(g.astype(value.dtype).reshape(len(parts), *parts[0].shape))
        if reduction == "mean":
            share = divide(np, each[0], value[1])
            each = [share, -share * divide(np, value[0], value[1])]
        summed = [k for k in range(value.ndim - 1) if reduction != "none" and k not in spec.keep]
        return np.broadcast_to(np.expand_dims(np.stack(each, -1), summed), value.shape)

    return results, join_columns
