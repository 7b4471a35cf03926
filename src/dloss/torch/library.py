"""Each operator's two passes as `torch.ops.dloss`, for the compiler, export and other tracers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dloss.core.checks import dtype_of
from dloss.core.operator import Arrays, Call, Operator, replaced
from dloss.torch import engines, flops, memory, onnx, private, routes, schedules, schemas
from dloss.torch.host import allocate

_LIBRARY = torch.library.Library("dloss", "DEF")
# The options that `names` lists, with commas between, take their values from `numbers`.
_PLAIN, _SCHEDULED = "str backend", "str backend, str names, Tensor[] numbers"


def forward(call: Call, backend: str) -> list[torch.Tensor]:
    if torch.jit.is_tracing():
        onnx.register_with_torchscript(call.op)
    run = getattr(torch.ops.dloss, call.op.name)
    options, numbers = schedules.split(call.options)
    if numbers:
        own = backend, ",".join(numbers), list(numbers.values())
        return run.scheduled(*schemas.pack(call.op, call.arrays, options, *own))
    return run.default(*schemas.pack(call.op, call.arrays, options, backend))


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
    own = backend, ",".join(numbers), list(numbers.values()), likes
    run = passes.scheduled if numbers else passes.checked
    gradients = list(run(g, list(saved), list(wanted), *schemas.pack(op, arrays, options, *own)))
    return [gradients.pop(0) if want else None for want in wanted]


def _engine(call: Call, backend: str) -> str:
    routes.check_tensors(call.op, call.arrays)
    engine = routes.engine_for(backend, call)
    if engine == "formula":
        raise RuntimeError(
            f"dloss has no kernel for {call.arrays[0].device}: trace the model there"
        )
    return engine


def _parse(op: Operator, count: int, args: Sequence[Any]) -> tuple[Call, str, list[Any]]:
    """For an overload with `count` arguments of its own: the call, its back end, and any likes."""
    call, (backend, *more) = schemas.unpack(op, args, count)
    if more and more[1]:
        numbers = dict(zip(more[0].split(","), more[1], strict=True))
        call = Call(op, call.arrays, replaced(call.options, **numbers))
    return call, backend, more[2:]


def _run_forward(parse: Callable[..., Any], *args: Any) -> list[torch.Tensor]:
    call, backend, _ = parse(args)
    return engines.forward_in_graph(schedules.settled(call), _engine(call, backend))


def _fake_forward(parse: Callable[..., Any], *args: Any) -> list[torch.Tensor]:
    return engines.empty_results(parse(args)[0])


def _run_backward(
    parse: Callable[..., Any], g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any
) -> list[Any]:
    call, backend, given = parse(args)
    for likes in map(iter, given):
        found = [None if a is None else next(likes) for a in call.arrays]
        before = [f and (f[0][1:], *f[1:]) for f in memory.facts(found)]
        memory.check_unchanged(call.op.arrays, before, call.arrays)
    routes.check_memory("the upstream gradient", g)
    engine = _engine(call, backend)
    wanted = [*wanted, *[False] * (len(call.arrays) - len(wanted))]  # A stored graph's is shorter.
    gradients = engines.backward(schedules.settled(call), engine, saved, g, wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(
    parse: Callable[..., Any], g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any
) -> list[Any]:
    arrays = [a for a, want in zip(parse(args)[0].arrays, wanted, strict=False) if want]
    return [allocate(a.shape, dtype_of(a), a, a.device) for a in arrays]


def define(op: Operator, autograd: Callable[[Call, str], list[torch.Tensor]]) -> None:
    """Register `op`, with `autograd` as its forward pass wherever derivatives may be wanted."""

    def add(name: str, first: str, own: str, run: Any, fake: Any) -> Callable[..., Any]:
        parse = functools.partial(_parse, op, own.count(",") + 1)
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        if name.endswith(".scheduled"):  # A CUDA graph would replay the numbers that it first saw.
            tags.append(torch.Tag.cudagraph_unsafe)
        _LIBRARY.define(f"{name}({first}{schemas.text(op, own)}) -> Tensor[]", tags=tags)
        outside = private.outside_graph(lambda *args: run(parse, *args))
        _LIBRARY.impl(name, outside, "CompositeExplicitAutograd")
        torch.library.register_fake(f"dloss::{name}", lambda *a: fake(parse, *a), lib=_LIBRARY)
        return parse

    for name, own in (op.name, _PLAIN), (f"{op.name}.scheduled", _SCHEDULED):
        parse = add(name, "", own, _run_forward, _fake_forward)
        for key in "Autograd", *private.BEFORE_TRANSFORMS:
            _LIBRARY.impl(name, lambda *args, parse=parse: autograd(*parse(args)[:2]), key)
    if not op.linear:
        first = "Tensor g, Tensor[] saved, bool[] wanted, "
        checked = f"{_SCHEDULED}, Tensor[] likes"
        # Stored graphs call the default overload.
        for overload, own in ("", _PLAIN), (".checked", checked), (".scheduled", checked):
            add(f"{op.name}_backward{overload}", first, own, _run_backward, _fake_backward)
    onnx.register(op)
    flops.register(op)
