"""An operator's value, tangent and gradients as JAX functions, each by a kernel or the formula."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from dloss.core import engines
from dloss.core.checks import work_dtype
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.jax import kernels
from dloss.jax.kernels import Numbers
from dloss.jax.primitives import NOT_LOCAL, KernelFunction, zero_safe
from dloss.jax.settings import mesh_of, numpy_promotion

# How those fields' names end.
_SCHEDULED = ("beta", "clip", "smoothing", "scale", "softcap", "temperature", "threshold", "z_loss")
# These turn a feature off or fully on, and keep leaner programs. The last is dropout's p = 1.
_CONSTANTS = (None, 0, 1, 2**32)


def split_numbers(options: Any) -> tuple[Any, Numbers]:
    """The options with None for each run-time number, and those numbers."""
    numbers = {
        name: np.uint32(value) if type(value) is int else value
        for name, value in zip(options._fields, options, strict=True)
        if name.endswith(_SCHEDULED) and (isinstance(value, jax.Array) or value not in _CONSTANTS)
    }
    return options._replace(**dict.fromkeys(numbers)) if numbers else options, numbers


def with_numbers(options: Any, numbers: Numbers, work: str) -> Any:
    """Undo `split_numbers`. Under x64, a number must not widen the arrays that it meets."""
    return options._replace(
        **{name: a if name == "threshold" else jnp.asarray(a, work) for name, a in numbers.items()}
    )


_WORTH_PYTHON = 2**12  # the elements from which a kernel repays a call into Python, roughly


class Plan(NamedTuple):
    """All that is static in a call. Its `arrays` are the operator's, and then its numbers."""

    op: Operator
    options: Any
    backend: str
    numbers: tuple[str, ...] = ()  # the options that are known only at run time
    by_row: bool = False  # Every array's first axis holds independent rows, which vmap may extend.
    summed: tuple[int, ...] = ()  # axes of an elementwise loss, whose upstream then stays small

    def on(self, arrays: Arrays) -> tuple[Call, Numbers]:
        count = len(arrays) - len(self.numbers)
        numbers = dict(zip(self.numbers, arrays[count:], strict=True))
        return Call(self.op, tuple(arrays[:count]), self.options), numbers

    def results(self, arrays: Arrays) -> list[Result]:
        return self.op.results(self.on(arrays)[0].arrays, self.options)

    def operands(self, arrays: Arrays) -> tuple[Arrays, Any]:
        """The formula's arrays and options."""
        call, numbers = self.on(arrays)
        return call.arrays, with_numbers(self.options, numbers, work_dtype(*call.arrays))

    def takes_kernel(self, arrays: Arrays) -> bool:
        if self.backend != "auto":
            return engines.choose(self.op, self.backend, "cpu") == "cpu"
        known = all(isinstance(n, int) for n in self.sizes(arrays))  # Export may give a symbol.
        return known and "cpu" in self.op.engines and jax.default_backend() == "cpu"

    def sizes(self, arrays: Arrays) -> tuple[Any, Any]:
        """The value's and the input's."""
        return math.prod(self.results(arrays)[0].shape), arrays[0].size

    def evaluate(self, arrays: Arrays) -> jax.Array:
        with numpy_promotion():
            return self.finish(self.op.evaluate(jnp, *self.operands(arrays)))

    def finish(self, terms: jax.Array) -> jax.Array:
        return terms.sum(self.summed) if self.summed else terms

    def differentiate(self, arrays: Arrays, g: jax.Array, wanted: Sequence[bool]) -> Arrays:
        g = jnp.expand_dims(g, self.summed)
        with numpy_promotion():
            return self.op.differentiate(jnp, g, *self.operands(arrays), wanted)

    def primitive(self, name: str, formula: Any, results: Any, **others: Any) -> KernelFunction:
        if not self.by_row:
            others["merged"] = None
        # For a batch of keys, dropout's formula takes 50 µs an element on JAX 0.10's CPU compiler.
        return KernelFunction(
            f"{self.op.name}_{name}", formula, results, slow=self.op.linear, **others
        )

    def unsaved(self, arrays: Arrays) -> jax.Array | None:
        """In place of what a forward pass saves: the backward kernel then makes that itself."""
        return kernels.nothing_saved(self.on(arrays)[0]) if self.takes_kernel(arrays) else None


def _forward(plan: Plan, arrays: Arrays) -> list[Any]:
    """The value, and what the kernels save if they run."""
    takes_kernel = plan.takes_kernel(arrays)

    def formula(arrays: Arrays) -> list[Any]:
        return [plan.evaluate(arrays), plan.unsaved(arrays) if takes_kernel else None]

    def kernel(arrays: Arrays) -> list[Any]:
        terms, saved = kernels.forward(*plan.on(arrays))
        return [plan.finish(terms), saved]

    shape, dtype, _ = plan.results(arrays)[0]
    value = jax.eval_shape(plan.finish, jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))
    return plan.primitive(
        "forward",
        formula,
        [value, plan.unsaved(arrays)],
        kernel=kernel if takes_kernel else None,
        required=plan.backend == "cpu",
        merged=lambda arrays: [differentiable(plan, *arrays)[0], None],
    )(arrays)


def _backward(plan: Plan, arrays: Arrays, saved: Any, g: jax.Array, wanted: list[bool]) -> Arrays:
    def kernel(arrays: Arrays, saved: jax.Array, g: jax.Array) -> Arrays:
        small = plan.backend == "auto" and max(plan.sizes(arrays)) < _WORTH_PYTHON
        formula = (lambda: plan.differentiate(arrays, g, wanted)) if small else None
        spread = jnp.expand_dims(g, plan.summed)
        return kernels.backward(*plan.on(arrays), saved, spread, wanted, formula)

    return plan.primitive(
        "backward",
        lambda arrays, _, g: plan.differentiate(arrays, g, wanted),
        [a if want else None for a, want in zip(arrays, wanted, strict=False)],
        kernel=None if saved is None else kernel,
        required=plan.backend == "cpu",
        merged=lambda arrays, _, g: _backward(plan, arrays, plan.unsaved(arrays), g, wanted),
    )(arrays, saved, g)


def _through(plan: Plan, arrays: Arrays, tangents: dict[int, jax.Array]) -> jax.Array:
    """The value's tangent by autodiff of the formula, for the arrays at these positions."""

    def value(given: dict[int, jax.Array]) -> jax.Array:
        return plan.evaluate([given.get(i, a) for i, a in enumerate(arrays)])

    return zero_safe(jax.linearize(value, {i: arrays[i] for i in tangents})[1], tangents)


def _push(plan: Plan, arrays: Arrays, tangents: Arrays) -> jax.Array:
    """The value's tangent, as the transpose of the formula's backward pass.

    So both modes get that pass's accuracy, which autodiff of the value would not reach.
    """

    def paired(g: jax.Array, tangents: Arrays) -> Any:
        gradients = plan.differentiate(arrays, g, [t is not None for t in tangents])
        pairs = zip(gradients, tangents, strict=True)
        return sum(jnp.sum(d * t) for d, t in pairs if t is not None)

    if plan.op.linear:
        return _through(plan, (jnp.zeros_like(tangents[0]), *arrays[1:]), {0: tangents[0]})
    ones = jnp.ones_like(plan.evaluate(arrays))
    return zero_safe(functools.partial(jax.grad(paired), ones), tangents)


def _tangent(plan: Plan, arrays: Arrays, saved: Any, tangents: Arrays, value: Any) -> jax.Array:
    """Like `_push`, but reverse mode turns it into `_backward`."""
    wanted = [tangent is not None for tangent in tangents]
    if plan.op.linear:  # Its derivative does not read the input.
        arrays = None, *arrays[1:]

    def formula(arrays: Arrays, _: Any, tangents: Arrays) -> jax.Array:
        return _push(plan, arrays, tangents)

    def transpose(g: jax.Array, arrays: Arrays, saved: Any, _: Arrays) -> Any:
        nothing = (None,) * len(arrays)
        if plan.op.linear:
            return nothing, None, (differentiable(plan, g, *arrays[1:])[0], None)
        return nothing, None, tuple(_backward(plan, arrays, saved, g, wanted))

    def merged(arrays: Arrays, _: Any, tangents: Arrays) -> jax.Array:
        value = jax.eval_shape(plan.evaluate, arrays)
        return _tangent(plan, arrays, plan.unsaved(arrays), tangents, value)

    kernel = None if saved is None else formula  # So that vmap keeps a kernel's slices apart.
    others = {"transpose": transpose, "merged": merged, "required": plan.backend == "cpu"}
    tangent = plan.primitive("tangent", formula, value, kernel=kernel, **others)
    return tangent(tuple(arrays), saved, tuple(tangents))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(plan: Plan, *arrays: Any) -> list[Any]:
    """The value, and what the kernels save."""
    if mesh_of(arrays) is None:
        return _forward(plan, arrays)
    if plan.backend == "cpu":
        raise RuntimeError(NOT_LOCAL)
    return [plan.evaluate(arrays), None]  # Plain operations carry shardings by themselves.


def is_still(tangent: Any) -> bool:
    return tangent is None or type(tangent) is SymbolicZero or tangent.dtype == jax.dtypes.float0


def _jvp(plan: Plan, arrays: Arrays, tangents: Arrays) -> Any:
    value, saved = differentiable(plan, *arrays)
    count = len(arrays) - len(plan.numbers)
    of_numbers = {i: t for i, t in enumerate(tangents) if i >= count and not is_still(t)}
    tangents = [None if is_still(tangent) else tangent for tangent in tangents[:count]]
    if all(tangent is None for tangent in tangents):
        change = jnp.zeros_like(value)
    elif mesh_of([*arrays, *tangents]) is None:
        change = _tangent(plan, arrays, saved, tangents, value)
    else:
        change = _push(plan, arrays, tangents)
    if of_numbers:  # A learnt temperature, say. No kernel has its gradient.
        change = change + _through(plan, arrays, of_numbers)
    still = None if saved is None else np.zeros(saved.shape, jax.dtypes.float0)
    return [value, saved], [change, still]


differentiable.defjvp(_jvp, symbolic_zeros=True)
