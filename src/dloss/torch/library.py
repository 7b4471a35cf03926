"""Each operator's two passes as `torch.ops.dloss`, for the compiler, export and other tracers."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dloss.ops.base import Arrays, Call, Operator, replaced
from dloss.ops.checks import dtype_of
from dloss.torch import engines, onnx, routes
from dloss.torch.host import allocate

_LIBRARY = torch.library.Library("dloss", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {t: t.__name__ for t in (str, bool, int, float)}
_SCHEMA_TYPES |= {int | None: "int?", float | None: "float?"}


def forward(call: Call, backend: str) -> list[torch.Tensor]:
    if torch.jit.is_tracing():
        onnx.register_with_torchscript(call.op)
    return getattr(torch.ops.dloss, call.op.name).default(*call.arrays, *call.options, backend)


def backward(
    call: Call, backend: str, saved: Arrays, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    """Gradients are dense here: a traced graph cannot hold a sparse one."""
    op, arrays, options = call
    options = replaced(options, sparse=False) if op.sparse else options
    run = getattr(torch.ops.dloss, f"{op.name}_backward").default
    gradients = list(run(g, list(saved), list(wanted), *arrays, *options, backend))
    return [gradients.pop(0) if want else None for want in wanted]


def _engine(call: Call, backend: str) -> str:
    routes.check_tensors(call.op, call.arrays)
    engine = routes.engine_for(backend, call.arrays)
    if engine == "formula":
        raise RuntimeError(
            f"dloss has no kernel for {call.arrays[0].device}: trace the model there"
        )
    return engine


def define(op: Operator, autograd: Callable[[Call, str], list[torch.Tensor]]) -> None:
    """Register `op`, with `autograd` as its forward pass wherever derivatives may be wanted."""
    options = [
        f"{_SCHEMA_TYPES[t]} {name}" for name, t in typing.get_type_hints(op.options).items()
    ]
    arguments = ", ".join([*(f"Tensor? {name}" for name in op.arrays), *options, "str backend"])

    def parse(args: Sequence[Any]) -> tuple[Call, str]:
        count = len(op.arrays)
        return Call(op, tuple(args[:count]), op.options(*args[count:-1])), args[-1]

    def run_forward(*args: Any) -> list[torch.Tensor]:
        call, backend = parse(args)
        return engines.forward(call, _engine(call, backend), tensors=True)

    def run_backward(g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any) -> list[Any]:
        call, backend = parse(args)
        gradients = engines.backward(call, _engine(call, backend), saved, g, wanted)
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any) -> list[Any]:
        arrays = [a for a, want in zip(args, wanted, strict=False) if want]
        return [allocate(a.shape, dtype_of(a), a, a.device) for a in arrays]

    def add(name: str, extra: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        _LIBRARY.define(f"{name}({extra}{arguments}) -> Tensor[]", tags=tags)
        _LIBRARY.impl(name, torch._disable_dynamo(run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"dloss::{name}", fake, lib=_LIBRARY)

    add(op.name, "", run_forward, lambda *args: engines.empty_results(parse(args)[0]))
    _LIBRARY.impl(op.name, lambda *args: autograd(*parse(args)), "Autograd")
    onnx.register(op)
    if not op.linear:
        add(
            f"{op.name}_backward",
            "Tensor g, Tensor[] saved, bool[] wanted, ",
            run_backward,
            fake_backward,
        )
