"""Pointwise losses on NumPy arrays."""

from typing import Any

import numpy as np

from dloss.compiler import calls
from dloss.core import checks
from dloss.numpy.bridge import Bound, as_array


def bind(loss: calls.Loss) -> Bound:
    """Lists and Python numbers take the dtype of the first array of floats, unless that would
    round their integers."""
    dtypes = [a.dtype for a in loss.arrays if isinstance(a, (np.ndarray, np.generic))]
    floats = [d for d in dtypes if checks.dtype_name(d.newbyteorder("=")) in checks.FLOATS]

    def array(name: str, value: Any) -> Any:
        exact = floats and calls.are_large_integers(value, floats[0].newbyteorder("="))
        return as_array(name, value, None if exact else floats[0] if floats else np.float64)

    given = [np.asarray(array("", a)) if calls.is_number(a) else a for a in loss.arrays]
    front = calls.Front(np, array, lambda number, dtype, _: np.asarray(number, dtype))
    with np.errstate(all="ignore"):
        call, places = calls.bind(loss._replace(arrays=given), front)
    return Bound(call, places=places)
