"""Vocabularies sharded over processes. Importing DTensor is slow, so it waits for the first one."""

from collections.abc import Callable
from typing import Any

import torch

from dloss.ops.base import Arrays, Call


def any_distributed(arrays: Arrays) -> bool:
    return any(hasattr(a, "placements") for a in arrays)


def by_class(logits: Any) -> bool:
    """Whether this is a DTensor whose classes are sharded."""
    return any(p.is_shard(min(1, logits.ndim - 1)) for p in getattr(logits, "placements", ()))


@torch._disable_dynamo
def run(call: Call, whole: Callable[[Call], torch.Tensor]) -> torch.Tensor:
    """A call of either cross entropy on DTensors. `whole` runs one that has every class."""
    from dloss.torch.sharded import dtensors

    if call.op.name == "cross_entropy":
        return dtensors.cross_entropy(call, whole)
    return dtensors.linear_cross_entropy(call, whole)
