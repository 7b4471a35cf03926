"""Record a call's two passes as ONNX functions, for the exporter and for `functions`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from dloss.core import checks
from dloss.core.operator import Call, Operator, SparseRows
from dloss.losses import bce, cross_entropy, kl_div, nll
from dloss.numpy import functional
from dloss.onnx import namespace as xp
from dloss.onnx import shapes, tensor
from dloss.onnx.cross_entropy import FORMULAS
from dloss.onnx.tensor import Recording, Tensor
from dloss.ops import dropout, hsigmoid
from dloss.ops.hsigmoid.tree import all_links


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


def _prepared(op: Operator, arrays: Sequence[Any], options: Any) -> Sequence[Any]:
    if op.name not in shapes.RULES:
        raise NotImplementedError(f"{op.name} has no ONNX form")
    return shapes.RULES[op.name].prepare(*widened(arrays), options)


def forward(call: Call, opset: int) -> onnx.FunctionProto:
    op, arrays, options = call
    with Recording(op.name, opset) as recording:
        ready = _prepared(op, [_tensor(a) for a in arrays], options)
        value = FORMULAS.get(op.name, op.formula).forward(xp, *ready, options)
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
        makers = FORMULAS.get(op.name, op.formula).backward(xp, g, *ready, options)
        outputs = {}
        for name in wrt:
            i = op.arrays.index(name)
            gradient = makers[i]()
            if isinstance(gradient, SparseRows):
                outputs[f"{name}_grad_rows"], gradient = gradient.rows, gradient.values
            else:
                stretched = name in shapes.RULES[op.name].stretched
                gradient = xp.sum_to_shape(gradient, given[i], stretched)
            outputs[f"{name}_grad"] = xp.astype(gradient, given[i].dtype)
        return recording.close({name: x.value for name, x in outputs.items()})


class Functions(NamedTuple):
    """An operator's two passes, as `functions` returns them.

    Attributes:
        forward: It maps the operator's arrays to `output`.
        backward: It maps `output_grad` and the same arrays to a `<name>_grad` for each of `wrt`.

    Examples:
        >>> list(dloss.onnx.functions("kl_div", np.ones(3), np.ones(3), opset=21).backward.input)
        ['output_grad', 'input', 'target']
    """

    forward: onnx.FunctionProto
    backward: onnx.FunctionProto


class _AnySize:
    """A dynamic size, which passes each of `bind`'s checks. The function makes them as it runs."""

    def __eq__(self, other: object) -> bool:
        return True

    def __lt__(self, other: object) -> bool:
        return False

    def __int__(self) -> int:
        raise ValueError("weight has a dynamic number of rows; fix that size, or give a tree")

    def __repr__(self) -> str:
        return "?"


def _dropout(seed: int | None, inplace: bool, **arguments: Any) -> Call:
    if inplace:
        raise ValueError("inplace must be False: an ONNX function cannot change its input")
    checks.check_array("input", arguments["input"], checks.FLOATS)
    key: Any = Input("seed", np.dtype(np.int64), ())
    if seed is not None:
        key = np.array(dropout.seed_words(seed), np.int64)
    return dropout.bind(**arguments, make_key=lambda: key)


def _hsigmoid(weight: Input, **arguments: Any) -> Call:
    if weight is not None and arguments["tree"] is None and arguments["path_table"] is None:
        weight = weight._replace(fixed_rows=True)  # The default tree has a node for each.
    return hsigmoid.bind(weight=weight, **arguments, links_of=all_links)


_BINDERS: dict[str, Callable[..., Call]] = {
    bce.OP.name: bce.bind,
    cross_entropy.OP.name: cross_entropy.bind,
    nll.OP.name: nll.bind,
    kl_div.OP.name: kl_div.bind,
    hsigmoid.OP.name: _hsigmoid,
    dropout.OP.name: _dropout,
}
_ARRAYS = ("input", "target", "weight", "pos_weight", "bias", "path_table", "path_code")


def _input(name: str, array: Any) -> Input:
    if isinstance(array, (np.ndarray, np.generic)):
        return Input(name, array.dtype.newbyteorder("="), array.shape)
    if not isinstance(array, onnx.ValueInfoProto):
        kind = type(array).__name__
        raise TypeError(f"{name} must be an onnx.ValueInfoProto or a NumPy array, got {kind}")
    declared = array.type.tensor_type
    if not declared.elem_type or not declared.HasField("shape"):
        raise ValueError(f"{name} needs an element type and a rank; only sizes may be dynamic")
    shape = [d.dim_value if d.HasField("dim_value") else _AnySize() for d in declared.shape.dim]
    return Input(name, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), tuple(shape))


def functions(
    operator: str | Callable[..., Any],
    *args: Any,
    opset: int,
    wrt: str | Sequence[str] = "input",
    **kwargs: Any,
) -> Functions:
    """Write an operator's two passes as ONNX functions of standard operators.

    They take the operator's arrays as inputs, in the same dtypes and ranks but at any size. Its
    other arguments are built in. The model must import the domain "dloss" at version 1.

    Args:
        operator: One of dloss's NumPy operators, or its name.
        *args: Its arguments, with an `onnx.ValueInfoProto` or a NumPy example for each array.
        opset: The model's, from 13.
        wrt: The name of the array that gets a gradient, or a list of them.
        **kwargs: Its keyword arguments.

    Returns:
        A `Functions`.

    Raises:
        TypeError: An argument has a type or dtype that is not allowed.
        ValueError: The operator has no ONNX form at this opset, or an argument does not fit it.

    Examples:
        >>> logits = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 10])
        >>> labels = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT64, ["N"])
        >>> forward, backward = dloss.onnx.functions(dloss.cross_entropy, logits, labels, opset=21)
        >>> list(backward.output)
        ['input_grad']
    """
    name = operator if isinstance(operator, str) else getattr(operator, "__name__", repr(operator))
    checks.check_choice("operator", name, list(_BINDERS))
    arguments = inspect.signature(getattr(functional, name)).bind(*args, **kwargs)
    arguments.apply_defaults()
    given = arguments.arguments
    inputs = {key: _input(key, given[key]) for key in _ARRAYS if given.get(key) is not None}
    call = _BINDERS[name](**given | inputs)
    floats = [key for key, array in inputs.items() if checks.dtype_of(array) in checks.FLOATS]
    wrt = [wrt] if isinstance(wrt, str) else list(wrt)
    if not wrt or len(set(wrt) & set(floats)) < len(wrt):
        raise ValueError(f"wrt must name some of the float arrays {floats}, each once; got {wrt}")
    opset = checks.check_integer("opset", opset)
    return Functions(forward(call, opset), backward(call, wrt, opset))
