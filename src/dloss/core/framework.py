"""What a pass needs of the arrays' owner."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dloss.core.operator import Call, Result
from dloss.core.primitives import Array, Namespace
from dloss.cpu import pool
from dloss.cpu.host import Host

# The fewest and the most elements of a block. A processor's stay in its cache, yet outweigh the
# calls that work on them. A device's must hide its launches.
CPU_BLOCKS, DEVICE_BLOCKS = (2**18, 2**19), (2**22, 2**25)


class Framework(Host):
    """This one is NumPy, and the others subclass it."""

    xp: Namespace = np
    runs_eager = False  # whether its arrays have the methods that an operator's `eager.py` calls

    def new_results(self, results: Sequence[Result], beside: Array) -> list[Array]:
        """Arrays to fill, on the device of `beside`."""
        return [self.empty(*result) for result in results]

    def new(self, beside: Array, shape: Sequence[int], dtype: str) -> Array:
        return self.new_results([Result(tuple(shape), dtype)], beside)[0]

    def new_value(self, call: Call) -> Array:
        return self.new_results([call.op.value_of(call.arrays, call.options)], call.arrays[0])[0]

    def empty_like(self, like: Array) -> Array:
        return self.empty(like.shape, like.dtype, like)

    def new_gradient(self, like: Array) -> Array:
        """`empty_like` for the CPU kernels, which may be on memory that an earlier one has left."""
        new = self.empty_like(like)
        if not (isinstance(new, np.ndarray) and pool.serves(new.nbytes)):
            return new
        return np.ndarray(new.shape, new.dtype, pool.lease(new.nbytes), strides=new.strides)

    def put(self, array: Array, index: Any, values: Array) -> None:
        """It rounds the values to the array's dtype."""
        array[index] = values

    def owned(self, value: Array) -> Array:
        """A formula's value, which may be a view, as one that callers can change in place."""
        return value

    def block_sizes(self, beside: Array) -> tuple[int, int]:
        return CPU_BLOCKS

    def can_read(self, array: Array) -> bool:
        """Whether Python can look at its elements without waiting for a device."""
        return True

    def for_formula(self) -> AbstractContextManager:
        """Under which `xp` does just what it is told, and warns of no infinity."""
        return np.errstate(all="ignore")
