"""The two cross entropies on one process's classes. Processes exchange five numbers a token."""

import functools
import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dloss.core import labels
from dloss.core.engines import Framework
from dloss.core.operator import Arrays, Call, Operator, Result
from dloss.core.primitives import Namespace
from dloss.heads import cross_entropy as linear_cross_entropy
from dloss.heads import driver
from dloss.heads.cross_entropy.shards import Sharded
from dloss.heads.engines import Passes
from dloss.torch import private
from dloss.torch.bridge import register
from dloss.torch.linear import matmul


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


def _objective(xp: Namespace, arrays: Arrays, options: Any, dtype: Any) -> Sharded:
    return Sharded(functools.partial(gather, options.group), xp, arrays, options, dtype)


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a loss over sharded classes has only a plain backward pass; for higher derivatives, "
        "call it inside dloss.backend('formula'), which gathers the shards"
    )


_NO_FORMULA: Any = types.SimpleNamespace(forward=_refuse, backward=_refuse)
_ALL = slice(None)


class _OfLogits:
    """The two passes over logits [N, width] that the caller holds."""

    def _objective(self, xp: Namespace, call: Call, engine: str) -> Sharded:
        z, target, w = call.arrays
        if engine == "cpu":
            _check_labels(xp, target, w, call.options)
        return _objective(xp, (z, None, None, target, w), call.options, torch.float64)

    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Tensor]:
        objective = self._objective(framework.xp, call, engine)
        values, top, root, _, mass = objective.forward(
            Passes(framework, engine), call.arrays[:1], _ALL
        )
        return [
            driver.finished_value(objective, values, call),
            torch.stack([top, root, mass]).double(),
        ]

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Tensor], g: Tensor,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        objective, passes = self._objective(framework.xp, call, engine), Passes(framework, engine)
        top, root, mass = objective.widened(saved[0])
        g, rooms = (
            objective.widened(objective.upstream(objective.spread(g))),
            [True, None, None, None],
        )
        return objective.backward(passes, call.arrays[:1], _ALL, (top, root, None, mass), g, rooms)[
            :3
        ]


def _check_labels(xp: Namespace, *arguments: Any) -> None:
    *_, target, _, options = arguments
    labels.check_range(xp, target, options.classes, options.ignore_index)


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
LINEAR_CROSS_ENTROPY = driver.driven(
    linear_cross_entropy.OP,
    driver.Driver(_objective, matmul.choose),
    name="sharded_linear_cross_entropy",
    options=Options,
    formula=_NO_FORMULA,
    check_indices=_check_labels,
)
register(CROSS_ENTROPY, LINEAR_CROSS_ENTROPY)
