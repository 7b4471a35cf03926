"""Walk a model's graphs and inline its functions. This works on protobufs, so it drops no field."""

import graphlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx.inliner
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

_MOST_NODES = 1_000_000
_BYTES_A_NODE = 2048  # so that constants stay within protobuf's 2 GB

# Under "" a number of nodes. Under a function's attribute, how often its value is copied.
Size = Counter[str]


def _domain(name: str) -> str:
    """The standard operators' domain has two spellings."""
    return "" if name == "ai.onnx" else name


def key_of(node: NodeProto) -> tuple[str, str]:
    return _domain(node.domain), node.op_type


def callee(node: NodeProto) -> tuple[str, str, str]:
    """Its key in `functions_of`, if it calls one of them."""
    return node.domain, node.op_type, node.overload


def functions_of(model: ModelProto) -> dict[tuple[str, str, str], FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in model.opset_import}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def everywhere(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from everywhere(graph.node)


class _Sizes:
    """How large a model's functions would be once inlined, found without inlining them."""

    def __init__(self, model: ModelProto) -> None:
        self.functions = functions_of(model)
        self.known: dict[Any, Size] = {}
        calls = {key: map(callee, everywhere(f.node)) for key, f in self.functions.items()}
        try:
            for key in graphlib.TopologicalSorter(calls).static_order():
                if key in self.functions:
                    self.known[key] = self.of_nodes(self.functions[key].node)
        except graphlib.CycleError:
            raise ValueError("cannot inline the model's functions: they are recursive") from None

    def of_attribute(self, attribute: AttributeProto) -> Size:
        if attribute.ref_attr_name:
            return Counter({attribute.ref_attr_name: 1})
        graphs = [attribute.g, *attribute.graphs]
        size = self.of_nodes(node for graph in graphs for node in graph.node)
        return size + Counter({"": attribute.ByteSize() // _BYTES_A_NODE})

    def of_nodes(self, nodes: Iterable[NodeProto]) -> Size:
        size: Size = Counter()
        for node in nodes:
            body, given = self.known.get(callee(node)), {a.name: a for a in node.attribute}
            size[""] += 1 + (body[""] if body else 0)
            if body:
                given = {a.name: a for a in self.functions[callee(node)].attribute_proto} | given
            for name, attribute in given.items():
                for key, count in self.of_attribute(attribute).items():
                    size[key] += count * (body[name] if body else 1)
        return size


def _check_size(model: ModelProto) -> None:
    """Thirty functions that each call the one before twice stand for a billion nodes."""
    sizes = _Sizes(model)
    calls = (node for node in everywhere(model.graph.node) if callee(node) in sizes.functions)
    if sizes.of_nodes(calls)[""] > _MOST_NODES:
        raise ValueError(
            f"cannot inline the model's functions: that makes more than {_MOST_NODES:,} nodes, "
            f"counting {_BYTES_A_NODE} bytes of constants as one"
        )


def _rename_overloads(model: ModelProto) -> None:
    """ONNX's inliner selects functions by name alone, so give each overload a name of its own."""
    defaults = (a for f in model.functions for a in f.attribute_proto)
    bodies = [model.graph, *model.functions, *(g for a in defaults for g in (a.g, *a.graphs))]
    nodes = [node for body in bodies for node in everywhere(body.node)]
    taken = {f.name for f in model.functions} | {node.op_type for node in nodes}
    fresh = (name for i in itertools.count() if (name := f"overload_{i}") not in taken)
    names = {key: next(fresh) for key, f in functions_of(model).items() if f.overload}
    for function in model.functions:
        if new := names.get((function.domain, function.name, function.overload)):
            function.name, function.overload = new, ""
    for node in nodes:
        if new := names.get(callee(node)):
            node.op_type, node.overload = new, ""


def inlined(model: ModelProto) -> ModelProto:
    """Use up `model` to make one without functions.

    ONNX's inliner forgets an attribute's default. So write them into the calls, a level at a time.
    """
    _check_size(model)
    _rename_overloads(model)
    while model.functions:
        defaults = {key: f.attribute_proto for key, f in functions_of(model).items()}
        for node in everywhere(model.graph.node):
            given = {attribute.name for attribute in node.attribute}
            stated = defaults.get(callee(node), ())
            node.attribute.extend(default for default in stated if default.name not in given)
        called = {callee(n) for f in model.functions for n in everywhere(f.node)}
        outermost = [key[:2] for key in defaults if key not in called]
        try:
            model = onnx.inliner.inline_selected_functions(model, outermost)
        except (RuntimeError, onnx.checker.ValidationError) as why:
            raise ValueError(f"cannot inline the model's functions: {why}") from None
        for function in [f for f in model.functions if (f.domain, f.name) in outermost]:
            model.functions.remove(function)
    return model
