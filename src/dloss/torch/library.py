"""Each operator's two passes as `torch.ops.dloss`, for the compiler, export and other tracers."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dloss.core.checks import dtype_of
from dloss.core.operator import Arrays, Call, Operator, replaced
from dloss.torch import engines, flops, memory, onnx, private, routes, schedules
from dloss.torch.host import allocate

_LIBRARY = torch.library.Library("dloss", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {t: t.__name__ for t in (str, bool, int, float)}
_SCHEMA_TYPES |= {int | None: "int?", float | None: "float?"}


def forward(call: Call, backend: str) -> list[torch.Tensor]:
    if torch.jit.is_tracing():
        onnx.register_with_torchscript(call.op)
    run = getattr(torch.ops.dloss, call.op.name)
    options, numbers = schedules.split(call.options)
    args = *call.arrays, *options, backend
    if numbers:
        return run.scheduled(*args, ",".join(numbers), list(numbers.values()))
    return run.default(*args)


def backward(
    call: Call, backend: str, saved: Arrays, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    """Gradients are dense here: a traced graph cannot hold a sparse one."""
    op, arrays, options = call
    options = replaced(options, sparse=False) if op.sparse else options
    options, numbers = schedules.split(options)
    passes = getattr(torch.ops.dloss, f"{op.name}_backward")
    # A graph passes on whatever its inputs have become. These empty tensors recall what they were.
    likes = [torch.empty((0, *f[0]), dtype=f[1], device=f[2]) for f in memory.facts(arrays) if f]
    args = g, list(saved), list(wanted), *arrays, *options, backend
    run = passes.scheduled if numbers else passes.checked
    gradients = list(run(*args, ",".join(numbers), list(numbers.values()), likes))
    return [gradients.pop(0) if want else None for want in wanted]


def _engine(call: Call, backend: str) -> str:
    routes.check_tensors(call.op, call.arrays)
    engine = routes.engine_for(backend, call)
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
    count, end = len(op.arrays), len(op.arrays) + len(options)

    def parse(args: Sequence[Any]) -> tuple[Call, str]:
        options, (backend, *more) = op.options(*args[count:end]), args[end:]
        if more and more[1]:
            options = replaced(options, **dict(zip(more[0].split(","), more[1], strict=True)))
        return Call(op, tuple(args[:count]), options), backend

    def run_forward(*args: Any) -> list[torch.Tensor]:
        call, backend = parse(args)
        return engines.forward(schedules.settled(call), _engine(call, backend), tensors=True)

    def run_backward(g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any) -> list[Any]:
        call, backend = parse(args)
        for likes in map(iter, args[end + 3 :]):
            found = [None if a is None else next(likes) for a in call.arrays]
            before = [f and (f[0][1:], *f[1:]) for f in memory.facts(found)]
            memory.check_unchanged(op.arrays, before, call.arrays)
        routes.check_memory("the upstream gradient", g)
        engine = _engine(call, backend)
        gradients = engines.backward(schedules.settled(call), engine, saved, g, wanted)
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any) -> list[Any]:
        arrays = [a for a, want in zip(args, wanted, strict=False) if want]
        return [allocate(a.shape, dtype_of(a), a, a.device) for a in arrays]

    def add(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        if name.endswith(".scheduled"):  # A CUDA graph would replay the numbers that it first saw.
            tags.append(torch.Tag.cudagraph_unsafe)
        _LIBRARY.define(f"{name}({schema}) -> Tensor[]", tags=tags)
        _LIBRARY.impl(name, private.outside_graph(run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"dloss::{name}", fake, lib=_LIBRARY)

    # The options that `names` lists, with commas between, take their values from `numbers`.
    numbers = ", str names, Tensor[] numbers"
    for name, more in (op.name, ""), (f"{op.name}.scheduled", numbers):
        add(name, arguments + more, run_forward, lambda *a: engines.empty_results(parse(a)[0]))
        for key in "Autograd", *private.BEFORE_TRANSFORMS:
            _LIBRARY.impl(name, lambda *args: autograd(*parse(args)), key)
    onnx.register(op)
    if not op.linear:
        schema = f"Tensor g, Tensor[] saved, bool[] wanted, {arguments}"
        add(f"{op.name}_backward", schema, run_backward, fake_backward)  # Stored graphs call it.
        schema += f"{numbers}, Tensor[] likes"
        for overload in "checked", "scheduled":
            add(f"{op.name}_backward.{overload}", schema, run_backward, fake_backward)
    flops.register(op)
