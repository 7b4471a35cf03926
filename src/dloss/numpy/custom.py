"""Pointwise and rowwise losses on NumPy arrays."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dloss.compiler import calls
from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.primitives import divide
from dloss.numpy.bridge import Bound, as_array


def bind(loss: Any) -> Bound:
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
        call, places, outputs = loss._replace(arrays=given).bind(front)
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
