"""NumPy, where a function brings its own pullback."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import dloss
from dloss.core.checks import FLOATS, dtype_of
from dloss.testing.arguments import bare
from dloss.testing.frameworks import LAYOUTS, Flat, Framework, Pullback, Step, laid_out
from dloss.testing.report import UsageError


class Outputs(list[Any]):
    """A function's outputs, with the pullback that it returned."""

    pullback: Callable[[Sequence[Any]], dict[int, Any]]  # gradients, by the array's position


class Adapter(Framework):
    name, layouts, imports = "numpy", LAYOUTS, "import numpy as np"
    array = (np.ndarray, np.floating)

    def prepare(self, fn: Callable[..., Any], pullback: Any) -> Callable[..., Any]:
        self.extra = self.extra if pullback is None else ", pullback=pullback"
        return _with_pullback(fn, pullback)

    def read(self, array: Any) -> np.ndarray:
        if np.ma.isMaskedArray(array):
            raise UsageError("masked arrays cannot be checked")
        array = np.asarray(array.to_dense() if isinstance(array, dloss.SparseRows) else array)
        return np.array(array, np.float64 if dtype_of(array) in FLOATS else None, order="C")

    def make(self, value: np.ndarray, dtype: str, like: Any, layout: str = "") -> np.ndarray:
        by_columns = like is not None and np.isfortran(np.asarray(like)) and not layout
        return laid_out(np, np.array(value, dtype, order="F" if by_columns else "C"), layout)

    def vjp(self, fn: Flat, arrays: list[Any], wrt: Sequence[int]) -> tuple[list[Any], Pullback]:
        outputs: Any = fn(*arrays)
        return outputs, lambda gs, keep: [*map(outputs.pullback(gs).get, wrt)]

    def allow(self, *dtypes: str) -> Any:
        if "bfloat16" in dtypes:
            import ml_dtypes  # noqa: F401  It teaches NumPy the name.
        return super().allow()

    def preamble(self, dtypes: set[str]) -> str:
        return self.imports + ", ml_dtypes" * ("bfloat16" in dtypes)

    def strides(self, array: Any) -> tuple[int, ...] | None:
        return None if array.flags.c_contiguous else (*np.divmod(array.strides, array.itemsize)[0],)

    def strided(self, source: str, shape: Any, strides: Any, like: Any) -> str:
        return f"np.lib.stride_tricks.as_strided({source}, {shape}, {like.strides})"

    def literal(self, values: str, dtype: str, like: Any, wanted: bool) -> str:
        return f'np.array({values}, "{dtype}")'

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        if self.extra:
            return f"grad = pullback({upstream}, {call.removeprefix('fn(')}"
        return f"value, pullback = {call}\ngrad = pullback({upstream})"

    def step(self, fn: Callable[..., Any], args: list, options: dict, wrt: list[int]) -> Step:
        """Of one of dloss's operators, which alone have a backward pass here."""
        value = fn(*args, **options)
        if isinstance(value, tuple):  # Log-probabilities take an upstream for each float result.
            value = [a for a in value if a.dtype.kind != "i"]
        upstream = np.ones_like(value)
        return lambda: dloss.vjp(fn, *args, argnums=wrt, **options)[1](upstream)


def _with_pullback(
    fn: Callable[..., Any], pullback: Callable[..., Any] | None
) -> Callable[..., Any]:
    """`fn` in the one form that the checker calls: it returns (value, pullback)."""
    if pullback is None and not getattr(bare(fn), "__module__", "").startswith("dloss.numpy."):
        return fn

    @functools.wraps(fn)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Callable[[Any], Any]]:
        if pullback is not None:
            return fn(*args, **kwargs), lambda g: pullback(g, *args, **kwargs)
        names = list(inspect.signature(fn).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        floats = [k for k, a in given.items() if hasattr(a, "dtype") and dtype_of(a) in FLOATS]
        return dloss.vjp(fn, *args, argnums=[names.index(k) for k in floats], **kwargs)

    return both


def split(result: Any) -> tuple[Any, Callable[[Any], Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise UsageError(
            "a NumPy function needs its pullback: return (value, pullback), "
            "or pass pullback=lambda g, *args: gradients"
        )
    return result
