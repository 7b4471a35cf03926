"""Remove a training graph's gradient accumulators, which only the training build can run."""

from typing import Any

import onnx
from onnx import GraphProto, helper

from dloss.onnx.expansion.graphs import everywhere, key_of, subgraphs

ACCUMULATOR = "com.microsoft", "InPlaceAccumulatorV2"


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
