"""What the checker and the doctor need from a framework, and which framework a function uses.

Each has an `Adapter` in this folder, which is imported only when that framework is met.
"""

import contextlib
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from dloss.core.primitives import Array, Namespace
from dloss.cpu.host import Host
from dloss.extras import require
from dloss.testing.arguments import bare
from dloss.testing.report import UsageError

Flat = Callable[..., list[Array]]  # from a function's arrays to its floating outputs
Pullback = Callable[[Sequence[Array], bool], Sequence[Array]]  # (upstreams, keep the graph)
Step = Callable[[], object]  # forward plus backward, which returns once the device has finished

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
    xp: Namespace = None
    nn: Namespace = None  # where it keeps its own losses and activations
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

    # The rest serves `dloss doctor`. `example` is an array on the device in question.
    @abstractmethod
    def step(self, fn: Callable[..., Any], args: list, options: dict, wrt: list[int]) -> Step:
        """A call and its backward pass, with nothing around them that would count in a timing."""

    def peak_mib(self, step: Step, example: Array) -> float | None:
        """A step's memory beyond its inputs, if the framework keeps count of it."""
        return None

    def own(self, operator: str) -> Callable[..., Any] | None:
        """The framework's own function for one of dloss's operators."""
        return getattr(self.nn, operator, None)

    def best_device(self) -> str:
        return "cpu"

    def on_cpu(self, example: Array) -> bool:
        return True

    def hardware(self, example: Array) -> str:
        """What the device is, or how many threads it has."""
        return f"threads: {Host().threads()}"

    def backend(self, example: Array) -> tuple[str, str]:
        """The back end that dloss's operators take on the device, and why."""
        if self.on_cpu(example):
            return "cpu", "the arrays are on the CPU, where Numba compiles kernels"
        return "formula", f"dloss.{self.name} has kernels only for the CPU"

    def exact_matmuls(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which matmuls keep the precision of their dtype."""
        return contextlib.nullcontext()


class Eager(Framework):
    """PyTorch and Paddle, which record a graph as they run, and have the same `autograd.grad`."""

    @abstractmethod
    def track(self, array: Array) -> Array:
        """Make the array require a gradient, and return it."""

    @abstractmethod
    def synchronize(self, example: Array) -> None:
        """Wait for an accelerator."""

    def grad(self, outputs: list[Array], inputs: list[Array], gs: Sequence, **how: bool) -> Any:
        """An output that is detached, or whose upstream gradient is None, is left out."""
        used = [k for k, out in enumerate(outputs) if gs[k] is not None and self.attached(out)]
        if not used:
            return [None] * len(inputs)
        outputs, gs = [outputs[k] for k in used], [gs[k] for k in used]
        return self.xp.autograd.grad(outputs, inputs, gs, allow_unused=True, **how)

    def recipe(self, call: str, name: str, upstream: str, outer: tuple[str, str] | None) -> str:
        grad = f"{self.name}.autograd.grad({call}, {name}, {upstream}"
        if outer is None:
            return f"(grad,) = {grad}, allow_unused=True)"
        return f"(first,) = {grad}, create_graph=True)\n" + self.recipe("first", *outer, None)

    def step(self, fn: Callable[..., Any], args: list, options: dict, wrt: list[int]) -> Step:
        leaves = [self.track(args[i]) for i in wrt]
        upstream = self.xp.ones_like(first(fn(*args, **options)))

        def step() -> None:
            self.xp.autograd.grad(first(fn(*args, **options)), leaves, upstream)
            if not self.on_cpu(upstream):
                self.synchronize(upstream)

        return step


def first(value: Any) -> Array:
    """Of several results, a step differentiates only the first."""
    return value[0] if isinstance(value, tuple) else value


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


NAMES = ("torch", "jax", "paddle", "numpy")
_PACKAGES = {"jaxlib": "jax", "optax": "jax", "flax": "jax"} | {name: name for name in NAMES}


def named(name: str) -> Framework:
    if name not in NAMES:
        raise UsageError(f"framework must be one of {', '.join(NAMES)}, got {name!r}")
    require(name, name)
    return importlib.import_module(f"{__name__}.{name}").Adapter()


def _of_module(module: str | None) -> str | None:
    return _PACKAGES.get((module or "").removeprefix("dloss.").partition(".")[0])


def _of_object(thing: Any) -> set[str | None]:
    if isinstance(thing, ModuleType):
        return {_of_module(thing.__name__)}
    classes = inspect.getmro(thing if isinstance(thing, type) else type(thing))
    owner = getattr(thing, "__module__", None) if inspect.isroutine(thing) else None
    return {_of_module(owner), *(_of_module(cls.__module__) for cls in classes)}


def _only(names: Iterable[str | None]) -> str | None:
    """Code for any framework may use NumPy too."""
    found = set(names) - {None}
    found = found - {"numpy"} or found
    return found.pop() if len(found) == 1 else None


def of_arrays(leaves: Iterable[Any]) -> str | None:
    arrays = [leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]
    return _only(name for array in arrays for name in _of_object(array)) or (
        "numpy" if any(isinstance(array, np.ndarray) for array in arrays) else None
    )


def of_function(fn: Callable[..., Any]) -> str | None:
    """The framework that `fn` comes from, or else the one that it or its module refers to."""
    fn = bare(fn)
    if name := _only(_of_object(fn) | _of_object(getattr(fn, "__self__", None))):
        return name
    fn = inspect.unwrap(fn)
    if not inspect.isfunction(fn):
        return None
    used = inspect.getclosurevars(fn)
    for things in (*used.globals.values(), *used.nonlocals.values()), fn.__globals__.values():
        if name := _only(name for thing in things for name in _of_object(thing)):
            return name
    return None


def choose(fn: Callable[..., Any], leaves: Iterable[Any], name: str | None) -> Framework:
    seen = of_arrays(leaves)
    if name and seen not in (None, name, "numpy"):
        raise UsageError(f"framework is {name!r}, but the arguments are {seen} arrays")
    if not (name := name or seen or of_function(fn)):
        raise UsageError(f"name the function's framework: one of {', '.join(NAMES)}")
    return named(name)
