"""Complete a linear loss's call with what PyTorch knows: autocast, and which gradients are due."""

import math
from typing import Any

import torch
from torch import Tensor

from dloss.core import checks
from dloss.core.backends import choice
from dloss.core.errors import BadType
from dloss.core.operator import Call, Operator, replaced
from dloss.heads import driver
from dloss.heads import linear as heads
from dloss.torch import bridge, routes, schedules
from dloss.torch.linear import matmul
from dloss.torch.linear.double_backward import Chunked


def defined(op: Any) -> Operator:
    """`op` with its passes, and in `torch.ops.dloss`."""
    op = driver.driven(op, driver.Driver(op.formula, matmul.choose), Chunked)
    bridge.register(op)
    return op


def as_tensor(value: Any, head: Any) -> Any:
    """For an argument that may be a single number. That does not widen the work to float64."""
    if not isinstance(head, Tensor):
        return value
    work = getattr(torch, checks.work_dtype(head))
    if isinstance(value, Tensor):
        return value.to(work) if value.dtype == torch.float64 and value.ndim == 0 else value
    return head.new_ones((), dtype=work) * value if isinstance(value, (int, float)) else value


def as_scale(value: Any, head: Any) -> Any:
    is_array = isinstance(value, Tensor) and (value.ndim > 0 or value.requires_grad)
    return as_tensor(value, head) if is_array else schedules.number(value)


def prepare(op: Operator, call: Call, settings: Any, dtype: torch.dtype | None) -> Call:
    call = routes.admit(call) if routes.watched() or not routes.are_ready(call.arrays) else call
    options = call.options
    changes: dict[str, Any] = {}
    kind = call.arrays[0].device.type
    if routes.autocasts(kind):
        narrow = checks.dtype_name(torch.get_autocast_dtype(kind))
        for name in "matmul", "teacher_matmul":
            if getattr(options, name, "float64") != "float64":
                changes[name] = narrow
        changes["dtype"] = checks.promote("float32", options.dtype)
    if dtype is not None:
        name = checks.dtype_name(dtype)
        changes["dtype"] = checks.check_choice("dtype", name, checks.FLOATS)
    if settings is not None:
        if not hasattr(settings, "batch_chunk_size"):
            raise BadType(f"options must be a LinearCrossEntropyOptions, got {settings!r}")
        changes["chunk"] = heads.check_chunk("options.batch_chunk_size", settings.batch_chunk_size)
    return Call(op, call.arrays, replaced(options, **changes))


def trained(a: Tensor | None) -> bool:
    return a is not None and a.requires_grad and torch.is_grad_enabled()


def _is_fixed(size: int) -> bool:
    """Comparing a symbolic size would narrow the shapes that its graph can take."""
    if not torch.compiler.is_compiling():
        return isinstance(size, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def with_speculation(call: Call) -> Call:
    fixed = _is_fixed(math.prod(call.arrays[0].shape[:-1]))
    return call.op.driver.plan(call, [trained(a) for a in call.arrays], fixed)


def trains_only_features(call: Call) -> bool:
    """And runs as two passes, not as a formula that PyTorch differentiates or stores."""
    if routes.transformed() or routes.exporting() or torch.jit.is_tracing():
        return False
    return trained(call.arrays[0]) and not any(trained(a) for a in call.arrays[1:])


def _in_blocks(call: Call) -> bool:
    """Whether the formula should sweep. A stored graph gets it whole, in PyTorch's operations."""
    if routes.engine_for(choice.name, call) != "formula":
        return False
    if torch.compiler.is_compiling():
        return not routes.exporting()
    return not (torch.jit.is_tracing() or schedules.has_tensors(call))


def run(call: Call) -> Tensor:
    call = with_speculation(call)
    return bridge._run(call, driver.BLOCKS, strict=False) if _in_blocks(call) else bridge.run(call)
