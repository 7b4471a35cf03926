"""The element type of each value, in one pass that also gets through operators ONNX lacks."""

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from dloss.onnx.expansion.graphs import key_of

Types = MutableMapping[str, onnx.TypeProto]


@functools.cache
def runtime_schemas() -> dict[tuple[str, str], Any]:
    """The operators that the installed ONNX Runtime has."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    # It registers ONNX's training preview, but has no kernels for it.
    return {(s.domain, s.name): s for s in schemas if s.domain != "ai.onnx.preview.training"}


def tensor_type(element: int) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(element, None)


def _sizeless(declared: onnx.TypeProto) -> onnx.TypeProto | None:
    if declared.HasField("tensor_type"):
        element = declared.tensor_type.elem_type
        return tensor_type(element) if element else None
    return declared if declared.WhichOneof("value") else None


def learn(types: Types, found: Mapping[str, onnx.TypeProto | None]) -> None:
    for name, declared in found.items():
        if name and declared is not None and (known := _sizeless(declared)) is not None:
            types[name] = known


def declared_in(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    types = {tensor.name: tensor_type(tensor.data_type) for tensor in stored}
    for values in graph.value_info, graph.output, graph.input:
        learn(types, {value.name: value.type for value in values})
    return types


def outputs_of(node: onnx.NodeProto, types: Types, opsets: Mapping[str, int]) -> dict[str, Any]:
    """The types that a node without subgraphs gives, as far as its schema tells."""
    domain, op = key_of(node)
    if op == "Constant" and node.attribute and node.attribute[0].HasField("t"):
        return {node.output[0]: tensor_type(node.attribute[0].t.data_type)}
    inputs = {name: types[name] for name in node.input if name in types}
    try:
        schema = onnx.defs.get_schema(op, opsets[domain], domain)
        found = onnx.shape_inference.infer_node_outputs(schema, node, inputs)
    except (
        KeyError,
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        found = {}
    if (formal := runtime_schemas().get((domain, op))) is None:
        return found
    # An output has the type of any input with the same type variable.
    given = zip(formal.inputs, node.input, strict=False)
    bound = {slot.typeStr: inputs[name] for slot, name in given if name in inputs}
    outputs = zip(formal.outputs, node.output, strict=False)
    return {name: bound.get(slot.typeStr) for slot, name in outputs} | found
