"""Teach `torch.onnx.export` the operators in `torch.ops.dloss`, without importing it or ONNX."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dloss.core.operator import Call, Operator
from dloss.torch import library, private

# The exporter gives an operator's results their types, as far as there are any.
_MOST_SAVED = 32


def _declared(op: Operator, kinds: Sequence[Any], options: Sequence[Any]) -> Call:
    """A call of a function's inputs, which have these dtypes and ranks."""
    from dloss.onnx import bridge

    if dict(zip(op.arrays, kinds, strict=True)).get("exclude"):
        raise NotImplementedError(f"{op.name} has no ONNX form with exclude")
    arrays = tuple(
        kind and bridge.Input(name, np.dtype(kind[0]), (None,) * kind[1])
        for name, kind in zip(op.arrays, kinds, strict=True)
    )
    return Call(op, arrays, op.options(*options))


def _record(call: Call, g: Any = None, wanted: Sequence[bool] = ()) -> list[Any]:
    """Add a call of the forward function to the exporter's graph, or with `g` of the backward."""
    import onnx_ir as ir
    from onnxscript import evaluator

    from dloss.onnx import bridge

    (op, values, options), opset = call, private.onnx_opset()
    kinds = [None if v is None else (v.dtype.numpy(), len(v.shape)) for v in values]
    declared, wrt = _declared(op, kinds, options), list(itertools.compress(op.arrays, wanted))
    body = bridge.forward(declared, opset) if g is None else bridge.backward(declared, wrt, opset)
    function, inputs = ir.serde.deserialize_function(body), [g, *values]
    node = ir.node(
        function.name, [v for v in inputs if v is not None], domain=function.domain,
        num_outputs=len(body.output),
    )  # fmt: skip
    recorder: Any = evaluator.default()
    recorder.functions[function.identifier()] = function
    recorder.nodes.append(node)
    return list(node.outputs)


def _forward(op: Operator, *args: Any, checked: bool = False) -> list[Any]:
    """The backward function starts from the inputs, so what is saved stays out of the graph."""
    import onnx_ir as ir

    return _record(library.unpack(op, args, 1)[0]) + [ir.Value() for _ in range(_MOST_SAVED)]


def _backward(op: Operator, g: Any, saved: Any, wanted: Sequence[bool], *args: Any) -> list[Any]:
    return _record(library.unpack(op, args, 4)[0], g, wanted)


def register(op: Operator) -> None:
    forward = getattr(torch.ops.dloss, op.name).default
    private.teach_onnx_exporter(forward, functools.partial(_forward, op))
    if not op.linear:
        backward = getattr(torch.ops.dloss, f"{op.name}_backward").checked
        private.teach_onnx_exporter(backward, functools.partial(_backward, op))


def _option(value: Any) -> Any:
    node = value.node()
    held = None if node.mustBeNone() else getattr(node, node.kindOf("value"))("value")
    return held.item() if isinstance(held, torch.Tensor) else held


def _replay(op: Operator, g: Any, *args: Any) -> Any:
    """`_forward` for the TorchScript exporter, which takes nodes one by one."""
    from onnx import helper, numpy_helper

    from dloss.onnx import bridge

    _, arrays, options = library.unpack(op, args, 1)[0]
    values = [None if a.node().mustBeNone() else a for a in arrays]
    kinds = [v and (str(v.type().dtype()).removeprefix("torch."), v.type().dim()) for v in values]
    # It has no uint32, and it rounds float64 scalars to float32.
    if (op.linear and values[1]) or any(kind and kind[0] == "float64" for kind in kinds):
        raise RuntimeError("to export float64 losses or dropout in training, pass dynamo=True")
    body = bridge.forward(_declared(op, kinds, [_option(a) for a in options]), g.opset)
    known = dict(zip(body.input, filter(None, values), strict=True))
    for node in body.node:
        attributes = {}
        for a in node.attribute:
            if a.type == a.TENSOR:
                attributes[f"{a.name}_t"] = torch.tensor(numpy_helper.to_array(a.t))
            else:
                attributes[f"{a.name}_i"] = helper.get_attribute_value(a)
        known[node.output[0]] = g.op(node.op_type, *map(known.get, node.input), **attributes)
    unpacked = g.original_node.output().uses()[0].user.outputsSize()
    return g.op("prim::ListConstruct", *[known["output"]] * unpacked)


def register_with_torchscript(op: Operator) -> None:
    """Call while TorchScript traces. `dynamo=False` exports so, as PyTorch 2.8 does by default."""
    if torch.onnx.is_in_onnx_export():
        symbolic = functools.partial(_replay, op)
        torch.onnx.register_custom_op_symbolic(f"dloss::{op.name}", symbolic, 9)
