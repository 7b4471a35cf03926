"""What an operator is to the front ends, and what its passes need of a framework."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dloss.core.checks import FLOATS, dtype_of, work_dtype
from dloss.core.primitives import Array, Namespace, as_flags, cast, unbroadcast
from dloss.cpu import pool
from dloss.cpu.host import Host

Arrays = Sequence[Array]  # None stands for one that was left out


class Result(NamedTuple):
    """An array that the forward kernels fill."""

    shape: tuple[int, ...]
    dtype: str
    like: Array | None = None  # an input of the same shape, whose layout it follows


@dataclass
class SparseRows:
    """A gradient that is zero but for some rows, as `hsigmoid_loss` gives with `sparse=True`.

    Attributes:
        shape: That of the dense array.
        rows: The indices of those rows, sorted and distinct.
        values: Their contents.

    Examples:
        >>> both = dloss.value_and_grad(dloss.hsigmoid_loss, argnums=2)
        >>> loss, dw = both(np.ones((1, 8)), [0], weight := np.zeros((7, 8)), sparse=True)
        >>> weight[dw.rows] -= 0.1 * dw.values
        >>> dw.rows
        array([0, 1, 3])
    """

    shape: tuple[int, ...]
    rows: Array = None
    values: Array = None

    def to_dense(self) -> np.ndarray:
        """The whole array."""
        dense = np.zeros(self.shape, self.values.dtype)
        dense[self.rows] = self.values
        return dense


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator's folder has `formula.py`, and may have the kernels `cpu.py` and `gpu.py`.

    formula.forward(xp, *arrays, options) gives the value, and must be right under autodiff.
    formula.backward(xp, g, *arrays, options) gives a function for each array's gradient.
    formula.Blocks(framework, call), if there is one, runs those on a part of the arrays at a time.
    eager.forward(framework, call, into) and eager.backward(framework, call, saved, g, wanted), if
    there is an `eager.py`, are the formula's passes with less work for PyTorch's eager operations.
    cpu.forward(host, arrays, results, options) fills `results`. An operator with indices returns
    the `host.number` that is nonzero if one may be bad.
    cpu.backward(host, g, arrays, saved, gradients, options) fills the gradients that are not None.
    cpu.both(host, g, arrays, results, gradients, options), for a reduced loss, is the two in one
    reading and to the bit, where there is a cpu.has_both(arrays, wanted, options) that agrees.
    They must reach arrays only through kernels and the host, so that they can be recorded.
    gpu.forward and gpu.backward do the same through `gpu/passes.py`, and give NaN for a bad index.
    """

    name: str
    package: str
    arrays: tuple[str, ...]
    options: type  # a NamedTuple of constants, with the value's `dtype` among them
    results: Callable[[Arrays, Any], list[Result]]  # the value, then what is saved for backward
    formula: ModuleType
    check_indices: Callable[..., None] | None = None  # (xp, *arrays, options): IndexError if bad
    linear: bool = False  # in its first array, and its own transpose: so forward is backward too
    sparse: tuple[str, ...] = ()  # arrays whose gradients are SparseRows if `options.sparse`
    driver: Any = None  # two passes in which kernels alternate with matmuls or collectives
    value: Callable[[Arrays, Any], Result] | None = None  # the first of `results`, for less work
    # Whether the last array that it saves is a checksum of the inputs. A caller that leaves that
    # out has them unchecked. Otherwise cpu.backward returns a number that is nonzero on a change.
    checksum: bool = False
    engines: set[str] = field(init=False)

    def __post_init__(self) -> None:
        modules = {"cpu": f"{self.package}.cpu", "triton": f"{self.package}.gpu"}
        found = {e for e, name in modules.items() if self.driver or importlib.util.find_spec(name)}
        object.__setattr__(self, "engines", {"formula", *found})

    @functools.cached_property
    def cpu(self) -> ModuleType:
        return importlib.import_module(f"{self.package}.cpu")

    @functools.cached_property
    def gpu(self) -> ModuleType:
        return importlib.import_module(f"{self.package}.gpu")

    @functools.cached_property
    def eager(self) -> Any:
        name = f"{self.package}.eager"
        return (
            None
            if self.driver or not importlib.util.find_spec(name)
            else importlib.import_module(name)
        )

    def value_of(self, arrays: Arrays, options: Any) -> Result:
        return self.value(arrays, options) if self.value else self.results(arrays, options)[0]

    def unchecked_results(self, arrays: Arrays, options: Any) -> list[Result]:
        return self.results(arrays, options)[: -1 if self.checksum else None]

    def has_checksum(self, arrays: Arrays, saved: Arrays, options: Any) -> bool:
        """Whether one is among what its kernels `saved`."""
        return self.checksum and len(saved) >= len(self.unchecked_results(arrays, options))

    def read_by_backward(self, arrays: Arrays) -> Arrays:
        """With None for a linear operator's input, which need not be kept."""
        return (None, *arrays[1:]) if self.linear else arrays

    def is_sparse(self, index: int, options: Any) -> bool:
        return bool(self.sparse) and self.arrays[index] in self.sparse and options.sparse

    def evaluate(self, xp: Namespace, arrays: Arrays, options: Any) -> Array:
        """The formula's value, computed in float32 or wider and rounded once."""
        value = self.formula.forward(xp, *widened(xp, arrays), options)
        return cast(xp, value, getattr(xp, options.dtype, arrays[0].dtype))

    def differentiate(
        self, xp: Namespace, g: Array, arrays: Arrays, options: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        """The formula's gradients, each with its input's shape and dtype, or None."""
        makers = self.formula.backward(xp, *widened(xp, (g, *arrays)), options)
        gradients: list[Any] = [None] * len(arrays)
        for i, array in enumerate(arrays):
            if wanted[i]:
                gradients[i] = gradient = makers[i]()
                if isinstance(gradient, SparseRows):
                    gradient.values = cast(xp, gradient.values, array.dtype)
                else:
                    gradients[i] = cast(xp, unbroadcast(xp, gradient, array.shape), array.dtype)
        return gradients


class Call(NamedTuple):
    """An operator with checked arguments, as each operator's `bind` returns it."""

    op: Operator
    arrays: tuple[Array, ...]
    options: Any


def replaced(options: Any, **changes: Any) -> Any:
    """`options._replace(**changes)`, which PyTorch 2.8 cannot compile."""
    fields = zip(type(options)._fields, options, strict=True)
    return type(options)(*[changes.get(name, value) for name, value in fields])


def widened(xp: Namespace, arrays: Arrays) -> list[Array | None]:
    """As a formula takes them: floats in the dtype to work in, and booleans as 0 or 1."""
    work = getattr(xp, work_dtype(*arrays))
    arrays = [as_flags(xp, a) if a is not None and dtype_of(a) == "bool" else a for a in arrays]
    return [cast(xp, a, work) if a is not None and dtype_of(a) in FLOATS else a for a in arrays]


def split_saved(saved: Arrays, count: int, reduction: str) -> tuple[Arrays, Array, Array]:
    """`count` arrays of a number for each row; a mean's divisor and value; the rows' checksums.
    The last two may be None."""
    others = [*[None] * (reduction != "mean"), *saved[count:], None]
    return saved[:count], others[0], others[1]


# The fewest and the most elements of a block. A processor's stay in its cache, yet outweigh the
# calls that work on them. A device's must hide its launches.
CPU_BLOCKS, DEVICE_BLOCKS = (2**18, 2**19), (2**22, 2**25)


class Framework(Host):
    """What a pass needs of the arrays' owner. This one is NumPy, and the others subclass it."""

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

    def beside(self, other: Array, array: Any) -> Array:
        """An array from the host on the other's device, without waiting for that."""
        return array

    def unobserved(self, device: Any) -> AbstractContextManager:
        """For work of dloss's own, which no tracer, mode or autodiff should see."""
        return nullcontext()

    def checksum(self, array: Array) -> Any:
        """Numbers, or on a device an array. It depends on the layout too."""
        from dloss.cpu.checksums import of_array  # It loads LLVM.

        return of_array(self, array)

    def for_formula(self) -> AbstractContextManager:
        """Under which `xp` does just what it is told, and warns of no infinity."""
        return np.errstate(all="ignore")
