"""Each operator's two passes as `torch.ops.dloss`, for the compiler, export and other tracers."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dloss.core.checks import dtype_of
from dloss.core.operator import Arrays, Call, Operator, replaced
from dloss.startup.imports import once_imported
from dloss.torch import host, private, routes, schedules
from dloss.torch.host import allocate

# An operator's arguments are its arrays, its options, then the overload's. Stored programs pass
# those by position, so what it has gained since its release comes last, with a default.

# By the name of each operator that has grown: how many arrays and options it was released with.
_RELEASED = {
    "distillation_loss": (3, 4),
    "linear_cross_entropy": (5, 10),
    "linear_distillation_loss": (7, 8),
    "linear_log_probs": (4, 8),
    "pointwise": (16, 5),
}
_TYPES: dict[Any, str] = {t: t.__name__ for t in (str, bool, int, float)}
_TYPES |= {int | None: "int?", float | None: "float?"}


def _ordered(op: Operator, arrays: list[Any], options: list[Any], own: Sequence[Any]) -> list[Any]:
    a, o = _RELEASED.get(op.name, (len(arrays), len(options)))
    return [*arrays[:a], *options[:o], *own, *arrays[a:], *options[o:]]


def _added(op: Operator) -> dict[str, Any]:
    """The later arguments, with their defaults."""
    options: Any = op.options
    a, o = _RELEASED.get(op.name, (len(op.arrays), len(options._fields)))
    later = {name: options._field_defaults[name] for name in options._fields[o:]}
    return dict.fromkeys(op.arrays[a:]) | later


def _schema(op: Operator, own: str) -> str:
    """The schema's arguments, around those that are an overload's `own`."""
    defaults = {name: f"={value}" for name, value in _added(op).items()}
    arrays = [f"Tensor? {name}{defaults.get(name, '')}" for name in op.arrays]
    hints = typing.get_type_hints(op.options).items()
    options = [f"{_TYPES[t]} {name}{defaults.get(name, '')}" for name, t in hints]
    return ", ".join(_ordered(op, arrays, options, [own]))


def pack(op: Operator, arrays: Sequence[Any], options: Any, *own: Any) -> list[Any]:
    return _ordered(op, list(arrays), list(options), own)


def unpack(op: Operator, args: Sequence[Any], count: int) -> tuple[Call, Sequence[Any]]:
    """The call, and the overload's `count` own arguments. PyTorch leaves out trailing defaults."""
    added, fields = _added(op), op.options._fields  # type: ignore[attr-defined]
    first = [name for name in (*op.arrays, *fields) if name not in added]
    given = added | dict(zip(first, args, strict=False))
    given |= dict(zip(added, args[len(first) + count :], strict=False))
    arrays, options = (tuple(given[name] for name in names) for names in (op.arrays, fields))
    return Call(op, arrays, op.options(*options)), args[len(first) :][:count]


_LIBRARY = torch.library.Library("dloss", "DEF")
# The options that `names` lists, with commas between, take their values from `numbers`.
_PLAIN, _SCHEDULED = "str backend", "str backend, str names, Tensor[] numbers"


def forward(call: Call, backend: str, checked: bool = False) -> list[torch.Tensor]:
    """If `checked`, two more results follow: see `host.with_storages`."""
    run, extra = getattr(torch.ops.dloss, call.op.name), {"checked": True} if checked else {}
    options, numbers = schedules.split(call.options)
    if numbers:
        own = backend, ",".join(numbers), list(numbers.values())
        return run.scheduled(*pack(call.op, call.arrays, options, *own), **extra)
    return run.default(*pack(call.op, call.arrays, options, backend), **extra)


def backward(
    call: Call, backend: str, saved: Arrays, g: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    """Gradients are dense here: a traced graph cannot hold a sparse one."""
    op, arrays, options = call
    options = replaced(options, sparse=False) if op.sparse else options
    options, numbers = schedules.split(options)
    passes = getattr(torch.ops.dloss, f"{op.name}_backward")
    # A graph passes on whatever its inputs have become. These empty tensors recall what they were.
    likes = [torch.empty((0, *f[0]), dtype=f[1], device=f[2]) for f in routes.metadata(arrays) if f]
    own = backend, ",".join(numbers), list(numbers.values()), likes
    run = passes.scheduled if numbers else passes.checked
    gradients = list(run(g, list(saved), list(wanted), *pack(op, arrays, options, *own)))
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
    call, (backend, *more) = unpack(op, args, count)
    if more and more[1]:
        numbers = dict(zip(more[0].split(","), more[1], strict=True))
        call = Call(op, call.arrays, replaced(call.options, **numbers))
    return call, backend, more[2:]


def _run_forward(parse: Callable[..., Any], *args: Any, checked: bool = False) -> Arrays:
    call, backend, _ = parse(args)
    return host.forward_in_graph(schedules.settled(call), _engine(call, backend), checked)


def _fake_forward(parse: Callable[..., Any], *args: Any, checked: bool = False) -> Arrays:
    return host.empty_results(parse(args)[0], checked)


def _run_backward(
    parse: Callable[..., Any], g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any
) -> list[Any]:
    call, backend, given = parse(args)
    for likes in map(iter, given):
        found = [None if a is None else next(likes) for a in call.arrays]
        before = [f and (f[0][1:], *f[1:]) for f in routes.metadata(found)]
        routes.check_metadata(call.op.arrays, before, call.arrays)
    routes.check_memory("the upstream gradient", g)
    engine = _engine(call, backend)
    wanted = [*wanted, *[False] * (len(call.arrays) - len(wanted))]  # A stored graph's is shorter.
    saved = host.without_storages(call, saved)
    gradients = host.backward(schedules.settled(call), engine, saved, g, wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(
    parse: Callable[..., Any], g: torch.Tensor, saved: Arrays, wanted: list[bool], *args: Any
) -> list[Any]:
    arrays = [a for a, want in zip(parse(args)[0].arrays, wanted, strict=False) if want]
    return [allocate(a.shape, dtype_of(a), a, a.device) for a in arrays]


def define(op: Operator, autograd: Callable[..., list[torch.Tensor]]) -> None:
    """Register `op`, with `autograd` as its forward pass wherever derivatives may be wanted."""

    def add(name: str, first: str, own: str, run: Any, fake: Any) -> Callable[..., Any]:
        parse = functools.partial(_parse, op, own.count(",") + 1)
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        if name.endswith(".scheduled"):  # A CUDA graph would replay the numbers that it first saw.
            tags.append(torch.Tag.cudagraph_unsafe)
        last = ", *, bool checked=False" if op.checksum and run is _run_forward else ""
        _LIBRARY.define(f"{name}({first}{_schema(op, own)}{last}) -> Tensor[]", tags=tags)
        outside = private.outside_graph(lambda *args, **kwargs: run(parse, *args, **kwargs))
        _LIBRARY.impl(name, outside, "CompositeExplicitAutograd")
        torch.library.register_fake(f"dloss::{name}", functools.partial(fake, parse), lib=_LIBRARY)
        return parse

    for name, own in (op.name, _PLAIN), (f"{op.name}.scheduled", _SCHEDULED):
        parse = add(name, "", own, _run_forward, _fake_forward)
        for key in "Autograd", *private.BEFORE_TRANSFORMS:
            _LIBRARY.impl(name, lambda *a, parse=parse, **k: autograd(*parse(a)[:2], **k), key)
    if not op.linear:
        first = "Tensor g, Tensor[] saved, bool[] wanted, "
        checked = f"{_SCHEDULED}, Tensor[] likes"
        # Stored graphs call the default overload.
        for overload, own in ("", _PLAIN), (".checked", checked), (".scheduled", checked):
            add(f"{op.name}_backward{overload}", first, own, _run_backward, _fake_backward)
    _register_flops(op)


# What `FlopCounterMode` counts for a linear loss: its matmuls, as if no token were ignored.


def _matmul_flops(call: Call, logits: bool, gradients: int) -> int:
    """For each head's logits, and the gradients of its features and weight whose bits are set."""
    shapes, heads = call.arrays, (0, 3) if hasattr(call.options, "teacher_matmul") else (0,)
    matmuls = {i: logits + (gradients >> i & 3).bit_count() for i in heads}
    return sum(2 * n * math.prod(shapes[i]) * shapes[i + 1][0] for i, n in matmuls.items())


def _register_flops(op: Operator) -> None:
    if not (op.driver and op.arrays[1].endswith("weight")):  # It has no head.
        return

    def forward(*args: Any, **_: Any) -> int:
        call = unpack(op, args, 3 if list in map(type, args) else 1)[0]
        known = op.arrays[-1] == "known" and call.arrays[-1] is not None
        return _matmul_flops(call, not known, call.options.ahead)

    def backward(g: Any, saved: Any, wanted: Sequence[bool], *args: Any, **_: Any) -> int:
        due = sum(want << i for i, want in enumerate(wanted))
        call = unpack(op, args, 4)[0]
        return _matmul_flops(call, not saved, due) if due & ~call.options.ahead else 0

    def enter() -> None:
        from torch.utils.flop_counter import register_flop_formula

        register_flop_formula(getattr(torch.ops.dloss, op.name))(forward)
        register_flop_formula(getattr(torch.ops.dloss, f"{op.name}_backward"))(backward)

    once_imported("torch.utils.flop_counter", enter)
