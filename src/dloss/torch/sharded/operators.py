"""The two cross entropies on one process's classes. Processes exchange five numbers a token."""

import dataclasses
import functools
import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.heads import cross_entropy as linear_cross_entropy
from dloss.ops.softmax import Transform
from dloss.torch import private
from dloss.torch.bridge import register
from dloss.torch.host import HOST
from dloss.torch.linear import driver
from dloss.torch.linear.objectives import CrossEntropy
from dloss.torch.linear.softmax import Rows, Softmax


class Shard(NamedTuple):
    group: str  # the process group's name
    classes: int
    first: int
    width: int
    widest: int

    def added_to(self, options: linear_cross_entropy.Options) -> Any:
        return Options._make((*options, *self))


# An operator's options are flat, since they become the arguments of torch.ops.dloss.
_FIELDS = typing.get_type_hints(linear_cross_entropy.Options) | typing.get_type_hints(Shard)
Options: Any = NamedTuple("Options", list(_FIELDS.items()))  # type: ignore[misc]


def gather(group: str, own: Tensor) -> Tensor:
    """Every process's tensor, stacked in the order of their ranks."""
    members = private.process_group(group)
    stacked = own.new_empty((members.size(), *own.shape))
    dist.all_gather(list(stacked), own.contiguous(), members)
    return stacked


def _objective(call: Call, engine: str) -> CrossEntropy:
    (*_, target, w), o = call.arrays, call.options
    transform, exchange = Transform(o.logit_scale, o.softcap), functools.partial(gather, o.group)
    softmax = Softmax(engine, transform, o.classes, o.width, w, o.first, exchange)
    return CrossEntropy(softmax, target, o)


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a loss over sharded classes has only a plain backward pass; for higher derivatives, "
        "call it inside dloss.backend('formula'), which gathers the shards"
    )


_NO_FORMULA: Any = types.SimpleNamespace(forward=_refuse, backward=_refuse)
_ALL = slice(None)


class _OfLogits:
    """The two passes over logits [N, width] that the caller holds."""

    def forward(self, framework: Any, call: Call, engine: str, tensors: bool) -> list[Tensor]:
        objective = _objective(call, engine)
        rows = objective.measure(call.arrays[:1], _ALL)
        loss = driver.reduced(objective, objective.value(rows, _ALL), call)
        return [loss, torch.stack(rows[:3])]

    def backward(
        self,
        framework: Any,
        call: Call,
        engine: str,
        saved: Sequence[Tensor],
        g: Tensor,
        wanted: Sequence[bool],
    ) -> list[Any]:
        objective, dz = _objective(call, engine), HOST.empty_like(call.arrays[0])
        g = driver.upstream(objective, g, call.options.reduction)
        objective.slopes(call.arrays[:1], _ALL, Rows(*saved[0]), g, [dz])
        return [dz, None, None]


def _results(arrays: Arrays, options: Any) -> list[Result]:
    tokens = arrays[0].shape[0]
    loss = Result((tokens,) if options.reduction == "none" else (), options.dtype)
    return [loss, Result((3, tokens), "float64")]


CROSS_ENTROPY = Operator(
    "sharded_cross_entropy",
    __name__,
    ("input", "target", "weight"),
    Options,
    _results,
    _NO_FORMULA,
    driver=_OfLogits(),
)
register(CROSS_ENTROPY)
LINEAR_CROSS_ENTROPY = driver.driven(
    dataclasses.replace(
        linear_cross_entropy.OP,
        name="sharded_linear_cross_entropy",
        options=Options,
        formula=_NO_FORMULA,
        check_indices=None,
    ),
    _objective,
)
