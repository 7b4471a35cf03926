"""Turn a training graph into one that stock ONNX Runtime runs."""

from collections.abc import Sequence

from onnx import ModelProto, helper

from dloss.onnx.expansion import inference
from dloss.onnx.expansion.accumulators import drop_accumulators
from dloss.onnx.expansion.expander import Expander
from dloss.onnx.expansion.graphs import callee, everywhere, functions_of, inlined, key_of, opsets_of
from dloss.onnx.expansion.sizes import check_size
from dloss.onnx.recording import DOMAIN, OLDEST_OPSET, VERSION

_FIRST_IR_WITH_FUNCTIONS = 8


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
    local, schemas = functions_of(model), inference.runtime_schemas()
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
        check_size(result)
        result = inlined(result)
    drop_accumulators(result.graph)
    if "" not in opsets_of(result):
        result.opset_import.add(domain="", version=OLDEST_OPSET)
    expander = Expander(result)
    expander.graph(result.graph, {})
    if expander.refused:
        raise UnsupportedOperators(expander.refused)
    if expander.made:
        result.ir_version = max(result.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    _import_used_domains(result)
    if inline:
        check_size(result)
        result = inlined(result)
        _import_used_domains(result)
    return result
