"""Record ONNX nodes while Python code runs, and close them into a function."""

import contextlib
import contextvars
import hashlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

# Stored models hold these two. The version changes only if a function's inputs or outputs do.
DOMAIN, VERSION = "dloss", 1
OLDEST_OPSET = 13

current: contextvars.ContextVar["Recording"] = contextvars.ContextVar("recording")


class Recording:
    """A function body in the making. Inside `with`, tensors add their nodes to it."""

    def __init__(self, name: str, opset: int) -> None:
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= opset <= newest:
            raise ValueError(f"opset must be between {OLDEST_OPSET} and {newest}, got {opset}")
        self.name, self.opset = name, opset
        self._need = OLDEST_OPSET, ""
        self._inputs: list[ir.Value] = []
        self._nodes: list[ir.Node] = []
        self._seen: ChainMap[Any, Sequence[ir.Value]] = ChainMap()
        self._numbers = itertools.count()

    def __enter__(self) -> "Recording":
        self._token = current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        current.reset(self._token)

    def need(self, opset: int, why: str) -> None:
        self._need = max(self._need, (opset, why))

    def input(self, name: str) -> ir.Value:
        self._inputs.append(ir.Value(name=name))
        return self._inputs[-1]

    def add(
        self, op: str, inputs: Sequence[ir.Value], outputs: int = 1, name: str = "", **attrs: Any
    ) -> Sequence[ir.Value]:
        """A node's outputs. Formulas repeat themselves, so an equal node is recorded once."""
        key = op, tuple(inputs), tuple(attrs.items())
        if key not in self._seen:
            values = [ir.Value(name=f"t{next(self._numbers)}") for _ in range(outputs)]
            name = f"{name} ({values[0].name})" if name else f"{op}_{values[0].name}"
            self._nodes.append(ir.node(op, inputs, attrs, outputs=values, name=name))
            self._seen[key] = values
        return self._seen[key]

    def constant(self, array: np.ndarray) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._seen:
            self._seen[key] = self.add("Constant", [], value=ir.Tensor(array))
        return self._seen[key][0]

    @contextlib.contextmanager
    def branch(self) -> Iterator[list[ir.Node]]:
        """Collect nodes for a subgraph, which may read the values recorded so far."""
        outer = self._nodes, self._seen
        self._nodes, self._seen = [], self._seen.new_child()
        yield self._nodes
        self._nodes, self._seen = outer

    def close(self, outputs: Mapping[str, ir.Value]) -> onnx.FunctionProto:
        """The function, named after its body: two that share a name are the same."""
        opset, why = self._need
        if self.opset < opset:
            raise ValueError(f"{self.name} needs opset {opset} or later {why}, got {self.opset}")
        ends = [ir.node("Identity", [v], outputs=[ir.Value(name=n)]) for n, v in outputs.items()]
        graph = ir.Graph(
            self._inputs,
            [end.outputs[0] for end in ends],
            nodes=self._nodes + ends,
            opset_imports={"": self.opset},
        )
        RemoveUnusedNodesPass()(ir.Model(graph, ir_version=8))
        function = ir.serde.serialize_function(
            ir.Function(DOMAIN, self.name, graph=graph, attributes=()), create_value_info=False
        )
        function.name += "_" + hashlib.sha256(function.SerializeToString()).hexdigest()[:12]
        return function
