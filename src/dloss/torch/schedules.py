"""Numbers that change from step to step. While a call is traced, its options hold them as tensors.

A float in a graph is a constant, so each new value would need a new graph.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.errors import BadValue
from dloss.core.operator import Call, replaced
from dloss.ops import dropout
from dloss.torch import namespace as xp
from dloss.torch import private, routes


def number(value: Any) -> Any:
    """An argument as `bind` should see it: `Traced`, if it will be known only at run time."""
    if value is None or (type(value) is float and not torch.compiler.is_dynamo_compiling()):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and torch.compiler.is_dynamo_compiling():
        value = torch.as_tensor(value)
    if isinstance(value, Tensor):
        readable = not (routes.watched() or value.is_meta or routes.is_fake(value))
        if readable or value.ndim or value.requires_grad or torch.jit.is_tracing():
            return value
        return checks.Traced(xp, value.float() if value.is_mps else value.double())
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)) and not is_fixed(value):
        # Spare the defaults, which `dynamic=True` makes symbolic though they never change.
        if private.all_floats_symbolic() and (value == 0 or value == 1):
            return 0.0 if value == 0 else 1.0
        # The compiler keeps a float out of its graph only where it is a factor or a term.
        one: Any = torch.ones((), dtype=torch.float64, device="cpu")
        return checks.Traced(xp, one * value)
    return value


def is_fixed(value: Any) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return isinstance(value, (float, int))
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(value)


def with_rate(call: Call, p: Any, training: bool, mode: str) -> Call:
    """Give a call of dropout its `Traced` p. One that is out of range makes the scale NaN."""
    rate: Any = checks.check_number("p", p, 0, 1)
    if not training:
        return Call(call.op, call.arrays, replaced(call.options, scale=1 - rate))
    scale = 1 / (1 - rate.where(rate != 1, 0.0)) if mode == dropout.MODES[0] else 1 + 0 * rate
    threshold = (rate.nan_to_num() * 2.0**32).ceil().long()
    return Call(call.op, call.arrays, replaced(call.options, scale=scale, threshold=threshold))


def split(options: Any) -> tuple[Any, dict[str, Tensor]]:
    """The options with 0 in place of each tensor, and the tensors by name."""
    fields = zip(type(options)._fields, options, strict=True)
    found = {name: value for name, value in fields if isinstance(value, Tensor)}
    return replaced(options, **dict.fromkeys(found, 0)) if found else options, found


def has_tensors(call: Call) -> bool:
    return Tensor in map(type, call.options)


def settled(call: Call) -> Call:
    """The call with its numbers read, as kernels need them."""
    if not has_tensors(call):
        return call
    op, arrays, options = call
    values = {name: tensor.item() for name, tensor in split(options)[1].items()}
    for name, value in values.items():
        if math.isnan(value):
            raise BadValue(f"{'p' if op is dropout.OP else name} is out of its range, or NaN")
    if values.get("threshold") == 0:
        arrays = arrays[0], None
    return Call(op, arrays, replaced(options, **values))
