"""Arrays that stand for ONNX values, and the recording of their nodes as a function.

They know a dtype and a rank, but never a size.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

# Stored models hold these two. The version changes only if a function's inputs or outputs do.
DOMAIN, VERSION = "dloss", 1
OLDEST_OPSET = 13
BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

current: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")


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

    def __enter__(self) -> Recording:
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


def node(
    op: str, *inputs: Tensor, dtype: np.dtype | None = None, ndim: int | None = None, **attrs: Any
) -> Tensor:
    """Record a node. Unless told, its output has the first dtype and the highest rank given."""
    (value,) = current.get().add(op, [x.value for x in inputs], **attrs)
    rank = max(x.ndim for x in inputs) if ndim is None else ndim
    return Tensor(value, inputs[0].dtype if dtype is None else dtype, rank)


def parameter(name: str, dtype: Any, ndim: int) -> Tensor:
    """The function's next input."""
    return Tensor(current.get().input(name), np.dtype(dtype), ndim)


def asarray(x: Any, dtype: Any = None) -> Tensor:
    if not isinstance(x, Tensor):
        array = np.asarray(x, dtype)
        return Tensor(current.get().constant(array), array.dtype, array.ndim)
    if dtype is None or x.dtype == dtype:
        return x
    return node("Cast", x, dtype=np.dtype(dtype), to=int(ir.DataType.from_numpy(np.dtype(dtype))))


def vector(items: Sequence[int | Tensor]) -> Tensor:
    """A shape or a list of axes, as ONNX takes them."""
    if not any(isinstance(item, Tensor) for item in items):
        return asarray(list(items), INT64)
    return node("Concat", *(asarray(item, INT64)[None] for item in items), axis=0)


def alike(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Two operands in one dtype. A float's beats an integer's, and an array's a scalar's."""

    def claim(x: Any) -> tuple[bool, int]:
        if isinstance(x, Tensor):
            return x.dtype.kind == "f", 1 + bool(x.ndim)
        return isinstance(x, float), 0

    first = max(a, b, key=claim)
    dtype = first.dtype if isinstance(first, Tensor) else np.dtype(type(first))
    return asarray(a, dtype), asarray(b, dtype)


def _binary(op: str, dtype: np.dtype | None = None, flip: bool = False) -> Callable[..., Any]:
    def method(a: Tensor, b: Any) -> Tensor:
        return node(op, *(alike(b, a) if flip else alike(a, b)), dtype=dtype)

    return method


class Tensor:
    def __init__(self, value: ir.Value, dtype: np.dtype, ndim: int) -> None:
        self.value, self.dtype, self.ndim = value, dtype, ndim

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        sizes = node("Shape", self, dtype=INT64, ndim=1)
        return tuple(Size(sizes[axis].value, INT64, 0) for axis in range(self.ndim))

    @property
    def T(self) -> Tensor:
        return node("Transpose", self, perm=(1, 0))

    def __bool__(self) -> bool:
        raise TypeError("a formula branched on a value that is known only when the model runs")

    __add__, __radd__ = _binary("Add"), _binary("Add", flip=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", flip=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", flip=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", flip=True)
    __lt__, __gt__ = _binary("Less", BOOL), _binary("Greater", BOOL)
    __eq__, __ge__ = _binary("Equal", BOOL), _binary("GreaterOrEqual", BOOL)
    __mod__, __matmul__ = _binary("Mod"), _binary("MatMul")

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __neg__(self) -> Tensor:
        return node("Neg", self)

    def __invert__(self) -> Tensor:
        return node("Not", self)

    def __floordiv__(self, divisor: int) -> Tensor:
        return (self - self % divisor) / divisor  # Div rounds towards 0, and Mod downwards.

    # ONNX shifts only unsigned integers, and has other bitwise operators only from opset 18.
    def __and__(self, other: Any) -> Tensor:
        if self.dtype.kind == "i" and isinstance(other, int) and not other & (other + 1):
            return self % (other + 1)
        return self._bitwise("And", other)

    def __or__(self, other: Any) -> Tensor:
        return self._bitwise("Or", other)

    def __xor__(self, other: Any) -> Tensor:
        return self._bitwise("Xor", other)

    def _bitwise(self, op: str, other: Any) -> Tensor:
        if self.dtype == BOOL:
            return node(op, self, other)
        current.get().need(18, "for its bitwise operators")
        return node(f"Bitwise{op}", *alike(self, other))

    def __rshift__(self, bits: int) -> Tensor:
        if self.dtype.kind == "i":
            return self // 2**bits
        return node("BitShift", *alike(self, bits), direction="RIGHT")

    def __lshift__(self, bits: int) -> Tensor:
        return self * 2**bits

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and index.dtype == BOOL:
            places = node("NonZero", index, dtype=INT64, ndim=2).T
            return node("GatherND", self, places, ndim=self.ndim - index.ndim + 1)
        if isinstance(index, Tensor):
            return node("Gather", self, index, ndim=self.ndim + index.ndim - 1)
        items = list(index) if isinstance(index, tuple) else [index]
        x, axis = self, 0
        for item in items:
            if item is ...:
                axis += self.ndim - sum(i is not None and i is not ... for i in items)
            elif item is None:
                x, axis = node("Unsqueeze", x, vector([axis]), ndim=x.ndim + 1), axis + 1
            elif isinstance(item, slice):
                x, axis = x._sliced(item, axis), axis + 1
            else:
                x = node("Gather", x, asarray(item, INT64), ndim=x.ndim - 1, axis=axis)
        return x

    def _sliced(self, part: slice, axis: int) -> Tensor:
        if part.start is None and part.stop is None:
            return self
        start = 0 if part.start is None else part.start
        stop = 2**63 - 1 if part.stop is None else part.stop
        return node("Slice", self, vector([start]), vector([stop]), vector([axis]))


class Size(Tensor):
    """The length of an axis. Where a formula asks whether there are any classes, there are."""

    def __bool__(self) -> bool:
        return True

    def __lt__(self, other: Any) -> Any:
        return False if isinstance(other, int) and other == 1 else super().__lt__(other)
