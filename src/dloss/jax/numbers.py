"""Numbers that people schedule are arguments of a program, so a new value compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dloss.core import checks
from dloss.core.errors import BadType

Number = float | jax.Array  # with no axes
Numbers = dict[str, Any]  # by their fields in an operator's options

# How those fields' names end.
_SCHEDULED = ("beta", "clip", "smoothing", "scale", "softcap", "temperature", "threshold", "z_loss")
# These turn a feature off or fully on, and keep leaner programs. The last is dropout's p = 1.
_CONSTANTS = (None, 0, 1, 2**32)


def as_number(name: str, value: Any) -> Any:
    """What to give `bind` for a number."""
    if not isinstance(value, jax.core.Tracer):
        return value
    array: Any = value
    if array.shape != () or checks.dtype_of(array) not in checks.NUMBERS:
        raise BadType(f"{name} must be a number, got a traced {jax.typeof(array).str_short()}")
    return checks.Traced(jnp, array.astype(float))


def split(options: Any) -> tuple[Any, Numbers]:
    """The options with None for each run-time number, and those numbers."""
    numbers = {
        name: np.uint32(value) if type(value) is int else value
        for name, value in zip(options._fields, options, strict=True)
        if name.endswith(_SCHEDULED) and (isinstance(value, jax.Array) or value not in _CONSTANTS)
    }
    return options._replace(**dict.fromkeys(numbers)) if numbers else options, numbers


def for_formula(options: Any, numbers: Numbers, work: str) -> Any:
    """Undo `split`. Under x64, a number must not widen the arrays that it meets."""
    return options._replace(
        **{name: a if name == "threshold" else jnp.asarray(a, work) for name, a in numbers.items()}
    )
