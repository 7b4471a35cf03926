"""The one link between ONNX and every operator: record a call's two passes as functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from dloss.core import checks
from dloss.core.operator import Call, Operator, SparseRows
from dloss.onnx import cross_entropy, nll, shapes, sums, tensor
from dloss.onnx import namespace as xp
from dloss.onnx.recording import Recording
from dloss.onnx.tensor import Tensor

_KERNELS = {"cross_entropy": cross_entropy, "nll_loss": nll}


class Input(NamedTuple):
    """In a call, an array that the function takes as an input. NumPy arrays are constants."""

    name: str
    dtype: np.dtype
    shape: tuple[Any, ...]
    fixed_rows: bool = False  # whether the options follow from its first size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> None:
        raise ValueError(f"{self.name} has shape {self.shape}; expected {shape}")


def widened(arrays: Sequence[Any], at_least: str = "float32") -> list[Any]:
    """Floats in the dtype to compute in."""
    work = checks.promote(checks.work_dtype(*arrays), at_least)
    is_float = [a is not None and checks.dtype_of(a) in checks.FLOATS for a in arrays]
    return [xp.astype(a, work) if wide else a for a, wide in zip(arrays, is_float, strict=True)]


def _tensor(array: Input | np.ndarray | None) -> Any:
    if not isinstance(array, Input):
        return None if array is None else tensor.asarray(array)
    x = tensor.parameter(array.name, array.dtype, array.ndim)
    if x.dtype == bool:  # ONNX Runtime would cast a byte of 255 to 255.
        return xp.astype(x, "int32") != 0
    if array.name == "seed":  # Dropout's key is its low and high word.
        return xp.stack([x & 0xFFFFFFFF, (x >> 32) & 0xFFFFFFFF], axis=0)
    if array.fixed_rows:
        rows = array.shape[0]
        return xp.checked(x, (rows, *x.shape[1:]), f"{array.name} must have {rows} rows")
    return x


def _passes(op: Operator) -> Any:
    return _KERNELS.get(op.name, op.formula)


def _prepared(op: Operator, arrays: Sequence[Any], options: Any) -> Sequence[Any]:
    if op.name not in shapes.RULES:
        raise NotImplementedError(f"{op.name} has no ONNX form")
    return shapes.RULES[op.name].prepare(*widened(arrays), options)


def forward(call: Call, opset: int) -> onnx.FunctionProto:
    op, arrays, options = call
    with Recording(op.name, opset) as recording:
        ready = _prepared(op, [_tensor(a) for a in arrays], options)
        value = _passes(op).forward(xp, *ready, options)
        return recording.close({"output": xp.astype(value, options.dtype).value})


def backward(call: Call, wrt: Sequence[str], opset: int) -> onnx.FunctionProto:
    op, arrays, options = call
    if op.name in shapes.RULES and not shapes.RULES[op.name].backward:
        raise NotImplementedError(
            f"the backward pass of {op.name} has no ONNX form, as it needs its arrays' sizes; "
            "write the step with torch.func.grad_and_value, which traces it at the example's"
        )
    with Recording(f"{op.name}_backward", opset) as recording:
        upstream = recording.input("output_grad")
        given = [_tensor(a) for a in arrays]
        ready = _prepared(op, given, options)
        shape = op.value_of(ready, options).shape
        g = xp.astype(Tensor(upstream, np.dtype(options.dtype), len(shape)), ready[0].dtype)
        g = xp.checked(g, shape, "output_grad must have the shape of the output")
        makers = _passes(op).backward(xp, g, *ready, options)
        outputs = {}
        for name in wrt:
            i = op.arrays.index(name)
            gradient = makers[i]()
            if isinstance(gradient, SparseRows):
                outputs[f"{name}_grad_rows"], gradient = gradient.rows, gradient.values
            else:
                stretched = name in shapes.RULES[op.name].stretched
                gradient = sums.to_shape_of(gradient, given[i], stretched)
            outputs[f"{name}_grad"] = xp.astype(gradient, given[i].dtype)
        return recording.close({name: x.value for name, x in outputs.items()})
