"""What an adapter provides."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dloss.core.primitives import Array
from dloss.testing.report import UsageError

Flat = Callable[..., list[Array]]  # from a function's arrays to its floating outputs
Pullback = Callable[[Sequence[Array], bool], Sequence[Array]]  # (upstreams, keep the graph)

# Dense layouts: for a number of axes, their order in memory from outermost to innermost.
ORDERS: dict[str, Callable[[int], list[int]]] = {
    "contiguous": lambda n: [*range(n)],
    "transposed": lambda n: [n - 1, *range(n - 1)],
    "channels_last": lambda n: [0, *range(2, n), 1],
    "column-major": lambda n: [*reversed(range(n))],
    "matrix-transposed": lambda n: [*range(n - 2), n - 1, n - 2],
}
# "stepped" has a gap after each element, and "padded" after each row, as a slice of columns has.
LAYOUTS = (*ORDERS, "stepped", "padded")


class Framework(ABC):
    name: str
    array: Any  # its type or types
    module: Any = ()  # the type of a function that holds parameters
    # Forward mode, as jvp(fn, arrays, tangents by position), and vmap(fn, axes).
    jvp: Any = None
    vmap: Any = None
    layouts: tuple[str, ...] = ()  # of LAYOUTS; upstreams are also "repeated"
    imports: str
    seeding = "np.random.seed({})"
    extra = ""  # source code for what else `check_gradients` needs to call the function

    def prepare(self, fn: Callable[..., Any], pullback: Any) -> Callable[..., Any]:
        """`fn` in the form that the checker calls."""
        if pullback is not None:
            raise UsageError(f"pullback is for NumPy functions; {self.name} makes its own")
        return fn

    @abstractmethod
    def read(self, array: Array) -> np.ndarray:
        """A copy on the host, with floats as float64."""

    @abstractmethod
    def make(self, value: np.ndarray, dtype: str, like: Array, layout: str = "") -> Array:
        """A new array on the device of `like`, and with its layout unless another is named."""

    @abstractmethod
    def vjp(
        self, fn: Flat, arrays: list[Array], wrt: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """Call `fn`. Afterwards `arrays` holds the very objects that it was given."""

    @abstractmethod
    def literal(self, values: str, dtype: str, like: Array, wanted: bool) -> str:
        """Source code for an array."""

    @abstractmethod
    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        """Source code that sets `grad`: the gradient of `name`, or the `outer` one of that."""

    def preamble(self, dtypes: set[str]) -> str:
        return self.imports

    def constant(self, value: Any) -> str:
        """Source code for an argument that is neither a number nor an array, if there is any."""
        return ""

    def strides(self, array: Array) -> tuple[int, ...] | None:
        """In elements, unless it is contiguous."""
        return None

    def strided(self, source: str, shape: Any, strides: Any, like: Array) -> str:
        return f"{source}.as_strided({list(shape)}, {list(strides)})"

    def dense(self, array: Array) -> Array:
        return array

    def attached(self, output: Array) -> bool:
        """Whether autodiff follows it."""
        return self.wants_gradient(output)

    def gradient(self, fn: Flat, arrays: list[Array], upstreams: list[Array], index: int) -> Array:
        """One array's gradient, in a form that `vjp` can differentiate."""
        raise UsageError(f"order=2 needs autodiff, which {self.name} does not have")

    def checks_bounds(
        self, step: Flat, given: Callable[[], list[Array]], others: Callable[[], list[Array]]
    ) -> bool:
        """Whether `step` is known to raise, and not to crash, on shapes that it cannot take.

        `given` and `others` make two sets of its arrays, which differ only in floating values.
        """
        return False

    def example(self, device: str) -> Array:
        """An array on the named device."""
        if device != "cpu":
            raise UsageError(f"{self.name} arrays have no device {device!r}")

    def key(self, seed: int) -> Any:
        """What a function's `key` or `rng` parameter takes."""
        return None

    def wants_gradient(self, array: Array) -> bool:
        return True

    def seed(self, seed: int, arrays: Sequence[Array]) -> None:  # noqa: B027
        """Seed the generators that serve the devices of `arrays`."""

    def random_state(self, arrays: Sequence[Array]) -> Callable[[], None]:
        """A function that puts those generators back to where they are now."""
        return lambda: None

    def allow(self, *dtypes: str) -> contextlib.AbstractContextManager[Any]:
        """A context in which arrays of these dtypes can be made."""
        return contextlib.nullcontext()


def used(outputs: Sequence[Array], gs: Sequence[Array], attached: Any) -> list[list[Array]]:
    """The outputs that backward starts from and their upstream gradients, or [] if none."""
    live = [(out, g) for out, g in zip(outputs, gs, strict=True) if g is not None and attached(out)]
    return [list(each) for each in zip(*live, strict=True)]


def laid_out(xp: Any, x: Array, layout: str) -> Array:
    """The values of `x` with other strides. Gaps hold values that a careless kernel will show."""
    if not x.ndim or layout in ("", "unused"):
        return x
    if layout == "repeated":
        return xp.broadcast_to(x.reshape([-1])[:1], x.shape)
    if layout == "padded":
        return xp.stack([xp.zeros_like(x), x], -2)[..., 1, :]
    if layout in ORDERS:
        axes, order = [*range(x.ndim)], ORDERS[layout](x.ndim) if x.ndim > 1 else [0]
        stored = xp.moveaxis(x, order, axes)
        return xp.moveaxis(stored.reshape([-1]).reshape(stored.shape), axes, order)
    return xp.stack([xp.zeros_like(x), x], -1)[..., 1]
