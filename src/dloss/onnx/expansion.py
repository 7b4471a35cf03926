"""Turn a training graph into one that stock ONNX Runtime runs."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from dloss.onnx import inference, training
from dloss.onnx.graphs import ACCUMULATOR, drop_accumulators, everywhere, inlined, key_of, subgraphs
from dloss.onnx.inference import Types
from dloss.onnx.recording import DOMAIN, OLDEST_OPSET, VERSION

_FIRST_IR_WITH_FUNCTIONS = 8


class UnsupportedOperators(ValueError):
    """`nodes` lists what could not be expanded: the operator, the node's name and the reason."""

    def __init__(self, nodes: Sequence[tuple[str, str, str]]) -> None:
        super().__init__(nodes)
        self.nodes = list(nodes)

    def __str__(self) -> str:
        lines = [f"  {operator} at node {name!r}: {why}" for operator, name, why in self.nodes]
        return "\n".join([f"cannot expand {len(lines)} of the model's nodes:", *lines])


class _Expander:
    """Walks the graphs in order, learning types and turning nodes into calls."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.opsets = {
            "" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import
        }
        self.local = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.bodies: dict[Any, Any] = {}
        self.refused: list[tuple[str, str, str]] = []

    def graph(self, graph: GraphProto, outer: Types, inputs: Sequence[str] = ()) -> list[Any]:
        """Expand a graph, and return the types of its outputs."""
        types = ChainMap(inference.declared_in(graph), outer)
        for value, name in zip(graph.input, inputs, strict=False):  # Loop and Scan may omit them.
            if value.name not in types.maps[0]:
                inference.learn(types, {value.name: outer.get(name)})
        for node in graph.node:
            inference.learn(types, self.node(node, types))
        return [types.get(value.name) for value in graph.output]

    def node(self, node: NodeProto, types: Types) -> dict[str, Any]:
        key, function = key_of(node), self.local.get((node.domain, node.op_type, node.overload))
        if function is not None:
            return self.through(function, node, types)
        if key in training.BODIES:
            try:
                return self.call(node, types)
            except (TypeError, ValueError) as why:
                if key[0]:  # ONNX's own losses run as they are.
                    self.refuse(node, str(why))
        elif key == ACCUMULATOR:
            self.refuse(node, "it can go only from the main graph, if no node reads its outputs")
        elif key not in inference.runtime_schemas():
            self.refuse(node, "stock ONNX Runtime lacks it, and dloss has no body for it")
        results = [self.graph(graph, types, node.input) for graph in subgraphs(node)]
        if results:  # A loop's first result is its condition.
            return dict(zip(reversed(node.output), reversed(results[0]), strict=False))
        return inference.outputs_of(node, types, self.opsets)

    def through(
        self, function: onnx.FunctionProto, node: NodeProto, types: Types
    ) -> dict[str, Any]:
        """The types that one of the model's own functions gives."""
        if not all(name in types for name in node.input if name):
            return {}
        inputs = [types.get(name, onnx.TypeProto()) for name in node.input]
        try:
            found = onnx.shape_inference.infer_function_output_types(
                function, inputs, node.attribute
            )
        except onnx.shape_inference.InferenceError:
            return {}
        return dict(zip(node.output, found, strict=False))

    def call(self, node: NodeProto, types: Types) -> dict[str, Any]:
        opset = self.opsets[""]
        if opset < OLDEST_OPSET:
            raise ValueError(f"the model has opset {opset}; bodies need {OLDEST_OPSET} or later")
        dtypes = []
        for name in node.input:
            if name and not (name in types and types[name].tensor_type.elem_type):
                raise ValueError(f"the element type of its input {name!r} is unknown")
            element = types[name].tensor_type.elem_type if name else 0
            dtypes.append(helper.tensor_dtype_to_np_dtype(element) if element else None)
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        attributes.pop("seed", None)  # DropoutGrad has Dropout's, and no use for it.
        signature = key_of(node), dtypes, attributes, [bool(name) for name in node.output]
        if repr(signature) not in self.bodies:
            self.bodies[repr(signature)] = training.body(*signature, opset)
        function, results = self.bodies[repr(signature)]
        if (DOMAIN, function.name, "") not in self.local:
            self.local[DOMAIN, function.name, ""] = function
            self.model.functions.append(function)
        node.domain, node.op_type = DOMAIN, function.name
        for names in node.input, node.output:
            names[:] = [name for name in names if name]
        del node.attribute[:]
        elements = map(helper.np_dtype_to_tensor_dtype, results)
        return dict(zip(node.output, map(inference.tensor_type, elements), strict=True))

    def refuse(self, node: NodeProto, why: str) -> None:
        name = node.name or f"(unnamed, gives {', '.join(node.output)})"
        self.refused.append((".".join(filter(None, key_of(node))), name, why))


def _check_whole(model: ModelProto) -> None:
    """Protobuf reads an empty file, or one cut between two fields, without complaint."""
    if not isinstance(model, ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto, got {type(model).__name__}")
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise ValueError("not a whole ONNX model: it lacks its IR version, graph or opset imports")
    imported = {"" if o.domain == "ai.onnx" else o.domain for o in model.opset_import}
    for domain in sorted({key_of(node)[0] for node in everywhere(model.graph.node)} - imported):
        raise ValueError(f"not a whole ONNX model: it lacks the opset import of {domain!r}")


def _has_foreign_functions(model: ModelProto) -> bool:
    """Whether a function holds nodes to expand or refuse. Their types depend on its caller."""
    known = {(f.domain, f.name) for f in model.functions}.union(inference.runtime_schemas())
    return any(key_of(n) not in known for f in model.functions for n in everywhere(f.node))


def _import_used_domains(model: ModelProto) -> None:
    bodies = [model.graph, *model.functions]
    used = {node.domain for body in bodies for node in everywhere(body.node)} | {"", "ai.onnx"}
    used |= {function.domain for function in model.functions}
    versions = {o.domain: o.version for f in model.functions for o in f.opset_import if o.domain}
    versions |= {DOMAIN: VERSION} | {o.domain: o.version for o in model.opset_import}
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(d, v) for d, v in versions.items() if d in used)


def expand(model: ModelProto, inline: bool = False) -> ModelProto:
    """A copy of a training graph that stock ONNX Runtime runs.

    Gradient operators and losses become calls of functions in the domain "dloss", or with `inline`
    their bodies. Accumulators go, and their gradients become outputs. Tensors whose data is
    external and not loaded keep their references. Raises `UnsupportedOperators` if nodes remain
    that the runtime lacks.

    >>> session = onnxruntime.InferenceSession(expand(onnx.load(path)).SerializeToString())
    """
    _check_whole(model)
    result = ModelProto()
    result.CopyFrom(model)
    if _has_foreign_functions(result):
        result = inlined(result)
    drop_accumulators(result.graph)
    if all(opset.domain not in ("", "ai.onnx") for opset in result.opset_import):
        result.opset_import.add(domain="", version=OLDEST_OPSET)
    expander = _Expander(result)
    expander.graph(result.graph, {})
    if expander.refused:
        raise UnsupportedOperators(expander.refused)
    if expander.bodies:
        result.ir_version = max(result.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    _import_used_domains(result)
    if inline:
        result = inlined(result)
        _import_used_domains(result)
    return result
