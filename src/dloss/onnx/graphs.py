"""Walks and edits of a model's graphs. They work on protobufs, so they drop no field."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, helper

ACCUMULATOR = "com.microsoft", "InPlaceAccumulatorV2"


def key_of(node: NodeProto) -> tuple[str, str]:
    return "" if node.domain == "ai.onnx" else node.domain, node.op_type


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def everywhere(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from everywhere(graph.node)


def inlined(model: ModelProto) -> ModelProto:
    """Use up `model` to make one without functions.

    ONNX's inliner forgets an attribute's default. So write them into the calls, a level at a time.
    """
    while model.functions:
        defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
        for node in everywhere(model.graph.node):
            given = {attribute.name for attribute in node.attribute}
            stated = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(default for default in stated if default.name not in given)
        called = {(n.domain, n.op_type) for f in model.functions for n in everywhere(f.node)}
        outermost = [key[:2] for key in defaults if key[:2] not in called]
        if not outermost:
            raise ValueError("cannot inline the model's functions: they are recursive")
        try:
            model = onnx.inliner.inline_selected_functions(model, outermost)
        except RuntimeError as why:
            raise ValueError(f"cannot inline the model's functions: {why}") from None
        for function in [f for f in model.functions if (f.domain, f.name) in outermost]:
            model.functions.remove(function)
    return model


def _remove(field: Any, names: set[str]) -> None:
    for i in reversed(range(len(field))):
        if field[i].name in names:
            del field[i]


def _read(graph: GraphProto) -> set[str]:
    """The names that nodes or subgraphs read."""
    nodes = list(everywhere(graph.node))
    returned = (v.name for node in nodes for inner in subgraphs(node) for v in inner.output)
    return {name for node in nodes for name in node.input if name}.union(returned)


def drop_accumulators(graph: GraphProto) -> None:
    """Give out each gradient in place of the flag that said it had been added to its buffer."""
    read, declared = _read(graph), {v.name: v.type for v in (*graph.value_info, *graph.input)}
    declared |= {
        t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer
    }
    replaced: dict[str, onnx.ValueInfoProto] = {}
    gradients, loose = {}, set()
    for i in reversed(range(len(graph.node))):
        node = graph.node[i]
        if key_of(node) == ACCUMULATOR and len(node.input) > 1 and read.isdisjoint(node.output):
            buffer, gradient, *flag = node.input
            known = declared.get(gradient, declared.get(buffer, onnx.TypeProto()))
            if not known.tensor_type.HasField("shape") and buffer in declared:
                known = declared[buffer]
            gradients[gradient] = helper.make_value_info(gradient, known)
            replaced |= dict.fromkeys(node.output, gradients[gradient])
            loose |= {buffer, *flag}
            del graph.node[i]
    if not gradients:
        return
    outputs = [replaced.get(v.name, v) for v in graph.output] + [*reversed(gradients.values())]
    distinct = {v.name: helper.make_value_info(v.name, v.type, v.doc_string) for v in outputs}
    del graph.output[:]
    graph.output.extend(distinct.values())
    unused = loose - _read(graph) - set(distinct)
    _remove(graph.input, unused)
    _remove(graph.initializer, unused)
    _remove(graph.value_info, set(replaced))
