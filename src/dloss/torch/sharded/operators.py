"""The operators on one process's classes: every linear loss, and cross entropy of logits."""

import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dloss.core import checks
from dloss.core.operator import Arrays, Call, Framework, Operator, Result
from dloss.core.primitives import Namespace
from dloss.heads import (
    binary_cross_entropy,
    cross_entropy,
    distillation,
    driver,
    log_probs,
    rowwise,
)
from dloss.heads.cross_entropy import CrossEntropy
from dloss.heads.engines import Passes
from dloss.heads.objective import Tile
from dloss.torch import private
from dloss.torch.bridge import register
from dloss.torch.linear import matmul


class Shard(NamedTuple):
    group: str  # the process group's name
    classes: int
    first: int
    width: int
    widest: int


def gather(group: str, own: Tensor) -> Tensor:
    """Every process's tensor, stacked in the order of their ranks."""
    members = private.process_group(group)
    stacked = own.new_empty((members.size(), *own.shape))
    dist.all_gather(list(stacked), own.contiguous(), members)
    return stacked


def _with_shard(options: type) -> type:
    """What `heads.shards` needs. It is flat, since its fields are arguments in torch.ops.dloss."""
    fields = typing.get_type_hints(options) | typing.get_type_hints(Shard)
    flat: Any = NamedTuple("Options", list(fields.items()))  # type: ignore[misc]

    class Options(flat):
        def gather(self: Any, own: Tensor) -> Tensor:
            return gather(self.group, own)

    return Options


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a loss over sharded classes has only a plain backward pass; for higher derivatives, "
        "call it inside dloss.backend('formula'), which gathers the shards"
    )


_NO_FORMULA: Any = types.SimpleNamespace(forward=_refuse, backward=_refuse)
_ALL = Tile(slice(None))


class _OfLogits:
    """The two passes over logits [N, width] that the caller holds."""

    def _objective(self, xp: Namespace, call: Call, engine: str) -> CrossEntropy:
        z, target, w = call.arrays
        if engine == "cpu":
            checks.check_range(xp, target, call.options.classes, call.options.ignore_index)
        return CrossEntropy(xp, (z, None, None, target, w, None, None), call.options, torch.float64)

    def forward(self, framework: Framework, call: Call, engine: str, tensors: bool) -> list[Tensor]:
        objective = self._objective(framework.xp, call, engine)
        values, *saved = objective.forward(Passes(framework, engine), call.arrays[:1], _ALL)
        return [driver.finished_value(objective, values, call), *saved]

    def reads_again(self, call: Call, saved: Sequence[Tensor]) -> bool:
        return True

    def backward(
        self, framework: Framework, call: Call, engine: str, saved: Sequence[Tensor], g: Tensor,
        wanted: Sequence[bool],
    ) -> list[Any]:  # fmt: skip
        objective, passes = self._objective(framework.xp, call, engine), Passes(framework, engine)
        g = objective.widened(objective.spread(g))
        (dz,), _ = objective.backward(passes, call.arrays[:1], _ALL, saved, g, [True], ())
        return [dz, None, None]


def _results(arrays: Arrays, options: Any) -> list[Result]:
    return [Result(arrays[0].shape[:1] if options.reduction == "none" else (), options.dtype)]


CROSS_ENTROPY = Operator(
    "sharded_cross_entropy",
    __name__,
    ("input", "target", "weight"),
    _with_shard(cross_entropy.Options),
    _results,
    _NO_FORMULA,
    driver=_OfLogits(),
)
# By the name of the operator that has all the classes.
LINEAR = {
    op.name: driver.driven(
        op,
        driver.Driver(op.formula, matmul.choose),
        name=f"sharded_{op.name}",
        options=_with_shard(op.options),
        formula=_NO_FORMULA,
    )
    for op in (cross_entropy.OP, log_probs.OP, binary_cross_entropy.OP, distillation.OP, rowwise.OP)
}
register(CROSS_ENTROPY, *LINEAR.values())
