"""Turn a training graph into one that stock ONNX Runtime runs."""

import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from dloss.onnx import bodies
from dloss.onnx.graphs import (
    callee,
    everywhere,
    functions_of,
    inlined,
    key_of,
    opsets_of,
    subgraphs,
)
from dloss.onnx.tensor import DOMAIN, OLDEST_OPSET, VERSION

Types = MutableMapping[str, onnx.TypeProto]
_FIRST_IR_WITH_FUNCTIONS = 8
_ACCUMULATOR = "com.microsoft", "InPlaceAccumulatorV2"


class UnsupportedOperators(ValueError):
    """`expand` met nodes that neither it nor the installed ONNX Runtime has.

    Args:
        nodes: Each one's operator, name and reason. It is an attribute too.

    Examples:
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        ...     step (float[N] x) => (float[N] dx) { dx = com.microsoft.SoftmaxGrad(x, x) }''')
        >>> dloss.onnx.expand(model)
        Traceback (most recent call last):
        dloss.onnx.expansion.UnsupportedOperators: ...SoftmaxGrad...
    """

    def __init__(self, nodes: Sequence[tuple[str, str, str]]) -> None:
        super().__init__(nodes)
        self.nodes = list(nodes)

    def __str__(self) -> str:
        lines = [f"  {operator} at node {name!r}: {why}" for operator, name, why in self.nodes]
        return "\n".join([f"cannot expand {len(lines)} of the model's nodes:", *lines])


@functools.cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    """The operators that the installed ONNX Runtime has."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    # It registers ONNX's training preview, but has no kernels for it.
    return {(s.domain, s.name): s for s in schemas if s.domain != "ai.onnx.preview.training"}


def _tensor_type(element: int) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(element, None)


def _sizeless(declared: onnx.TypeProto) -> onnx.TypeProto | None:
    if declared.HasField("tensor_type"):
        element = declared.tensor_type.elem_type
        return _tensor_type(element) if element else None
    return declared if declared.WhichOneof("value") else None


def _learn(types: Types, found: Mapping[str, onnx.TypeProto | None]) -> None:
    for name, declared in found.items():
        if name and declared is not None and (known := _sizeless(declared)) is not None:
            types[name] = known


def _declared_in(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    types = {tensor.name: _tensor_type(tensor.data_type) for tensor in stored}
    for values in graph.value_info, graph.output, graph.input:
        _learn(types, {value.name: value.type for value in values})
    return types


def _outputs_of(node: onnx.NodeProto, types: Types, opsets: Mapping[str, int]) -> dict[str, Any]:
    """The types that a node without subgraphs gives, as far as its schema tells."""
    domain, op = key_of(node)
    if op == "Constant" and node.attribute and node.attribute[0].HasField("t"):
        return {node.output[0]: _tensor_type(node.attribute[0].t.data_type)}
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
    if (formal := _runtime_schemas().get((domain, op))) is None:
        return found
    # An output has the type of any input with the same type variable.
    given = zip(formal.inputs, node.input, strict=False)
    bound = {slot.typeStr: inputs[name] for slot, name in given if name in inputs}
    outputs = zip(formal.outputs, node.output, strict=False)
    return {name: bound.get(slot.typeStr) for slot, name in outputs} | found


def _remove(field: Any, names: set[str]) -> None:
    for i in reversed(range(len(field))):
        if field[i].name in names:
            del field[i]


def _read(graph: GraphProto) -> set[str]:
    """The names that nodes or subgraphs read."""
    nodes = list(everywhere(graph.node))
    returned = (v.name for node in nodes for inner in subgraphs(node) for v in inner.output)
    return {name for node in nodes for name in node.input if name}.union(returned)


def _drop_accumulators(graph: GraphProto) -> None:
    """Only the training build runs them. Each gradient replaces its accumulator's output flag."""
    read, declared = _read(graph), {v.name: v.type for v in (*graph.value_info, *graph.input)}
    declared |= {
        t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer
    }
    replaced: dict[str, onnx.ValueInfoProto] = {}
    gradients, loose = {}, set()
    for i in reversed(range(len(graph.node))):
        node = graph.node[i]
        if key_of(node) == _ACCUMULATOR and len(node.input) > 1 and read.isdisjoint(node.output):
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


class _Expander:
    """Walks a model's graphs in order, and turns nodes into calls of bodies.

    It learns each value's element type on the way, also through operators that ONNX lacks.
    """

    def __init__(self, model: ModelProto) -> None:
        self.model, self.opsets = model, opsets_of(model)
        self.local = functions_of(model)
        self.made: dict[Any, Any] = {}
        self.refused: list[tuple[str, str, str]] = []

    def graph(self, graph: GraphProto, outer: Types, inputs: Sequence[str] = ()) -> list[Any]:
        """Expand a graph, and return the types of its outputs."""
        types = ChainMap(_declared_in(graph), outer)
        for value, name in zip(graph.input, inputs, strict=False):  # Loop and Scan may omit them.
            if value.name not in types.maps[0]:
                _learn(types, {value.name: outer.get(name)})
        for node in graph.node:
            _learn(types, self.node(node, types))
        return [types.get(value.name) for value in graph.output]

    def node(self, node: NodeProto, types: Types) -> dict[str, Any]:
        """Expand, keep or refuse a node, and return the types of its outputs by name."""
        key, function = key_of(node), self.local.get(callee(node))
        if function is not None:
            return self.through(function, node, types)
        if key in bodies.BODIES:
            try:
                return self.call(node, types)
            except (TypeError, ValueError) as why:
                if key[0]:  # ONNX's own losses run as they are.
                    self.refuse(node, str(why))
        elif key == _ACCUMULATOR:
            self.refuse(node, "it can go only from the main graph, if no node reads its outputs")
        elif key not in _runtime_schemas():
            self.refuse(node, "stock ONNX Runtime lacks it, and dloss has no body for it")
        results = [self.graph(graph, types, node.input) for graph in subgraphs(node)]
        if results:  # A loop's first result is its condition.
            return dict(zip(reversed(node.output), reversed(results[0]), strict=False))
        return _outputs_of(node, types, self.opsets)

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
        """Make the node a call of its body, or raise the reason why it has none."""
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
        if repr(signature) not in self.made:
            self.made[repr(signature)] = bodies.body(*signature, opset)
        function, results = self.made[repr(signature)]
        if (DOMAIN, function.name, "") not in self.local:
            self.local[DOMAIN, function.name, ""] = function
            self.model.functions.append(function)
        node.domain, node.op_type = DOMAIN, function.name
        for names in node.input, node.output:
            names[:] = [name for name in names if name]
        del node.attribute[:]
        elements = map(helper.np_dtype_to_tensor_dtype, results)
        return dict(zip(node.output, map(_tensor_type, elements), strict=True))

    def refuse(self, node: NodeProto, why: str) -> None:
        name = node.name or f"(unnamed, gives {', '.join(node.output)})"
        self.refused.append((".".join(filter(None, key_of(node))), name, why))


def _check_whole(model: ModelProto) -> None:
    """Protobuf reads an empty file, or one cut between two fields, without complaint."""
    if not isinstance(model, ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto, got {type(model).__name__}")
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise ValueError("not a whole ONNX model: it lacks its IR version, graph or opset imports")
    used = {key_of(node)[0] for node in everywhere(model.graph.node)}
    if missing := used - set(opsets_of(model)):
        raise ValueError(f"not a whole ONNX model: it lacks the opset import of {min(missing)!r}")


def _has_foreign_functions(model: ModelProto) -> bool:
    """Whether a function holds nodes to expand or refuse. Their types depend on its caller."""
    local, schemas = functions_of(model), _runtime_schemas()
    nodes = (node for function in model.functions for node in everywhere(function.node))
    return any(callee(node) not in local and key_of(node) not in schemas for node in nodes)


def _import_used_domains(model: ModelProto) -> None:
    bodies = [model.graph, *model.functions]
    used = {node.domain for body in bodies for node in everywhere(body.node)} | {"", "ai.onnx"}
    used |= {function.domain for function in model.functions}
    versions = {o.domain: o.version for f in model.functions for o in f.opset_import if o.domain}
    versions |= {DOMAIN: VERSION} | {o.domain: o.version for o in model.opset_import}
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(d, v) for d, v in versions.items() if d in used)


def expand(model: ModelProto, inline: bool = False) -> ModelProto:
    """Make a graph of ONNX Runtime's training build run on the stock one.

    Gradient operators and losses become calls of functions in the domain "dloss". Accumulators go,
    and their gradients become outputs.

    Args:
        model: The training graph. Tensors whose data is external and not loaded keep their
            references.
        inline: Put every function's nodes in place of its calls.

    Returns:
        A new model.

    Raises:
        UnsupportedOperators: Nodes remain that the runtime lacks.
        ValueError: Functions to inline are recursive, or would make over a million nodes.

    Examples:
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        ...     step (float[N] g, float[N] y) => (float[N] dx) {
        ...         dx = com.microsoft.TanhGrad(g, y)
        ...     }''')
        >>> dloss.onnx.expand(model).graph.node[0].domain
        'dloss'
    """
    _check_whole(model)
    result = ModelProto()
    result.CopyFrom(model)
    if _has_foreign_functions(result):
        result = inlined(result)
    _drop_accumulators(result.graph)
    if "" not in opsets_of(result):
        result.opset_import.add(domain="", version=OLDEST_OPSET)
    expander = _Expander(result)
    expander.graph(result.graph, {})
    if expander.refused:
        raise UnsupportedOperators(expander.refused)
    if expander.made:
        result.ir_version = max(result.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    _import_used_domains(result)
    if inline:
        result = inlined(result)
        _import_used_domains(result)
    return result
