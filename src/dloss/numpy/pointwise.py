"""Pointwise losses on NumPy arrays."""

from typing import Any

import numpy as np

from dloss.compiler import calls
from dloss.core import checks
from dloss.numpy.bridge import Bound, as_array


def bind(loss: calls.Loss) -> Bound:
    """Lists and Python numbers take the dtype of the first array of floats, but for masks
    and integers that it would round."""
    dtypes = [a.dtype for a in loss.arrays if isinstance(a, (np.ndarray, np.generic))]
    native = [dtype.newbyteorder("=") for dtype in dtypes]
    like = next((d for d in native if checks.dtype_name(d) in checks.FLOATS), np.dtype(float))

    def array(name: str, value: Any) -> Any:
        return as_array(name, value, None if calls.keeps_dtype(value, like) else like)

    given = [np.asarray(array("", a)) if calls.is_number(a) else a for a in loss.arrays]
    front = calls.Front(np, array, lambda number, dtype, _: np.asarray(number, dtype))
    with np.errstate(all="ignore"):
        call, places = calls.bind(loss._replace(arrays=given), front)
    return Bound(call, places=places)
