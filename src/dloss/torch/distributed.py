"""The operators on DTensors. Importing DTensor is slow, so it waits for the first one."""

from collections.abc import Callable

import torch

from dloss.core.operator import Arrays, Call
from dloss.torch import bridge


def any_distributed(arrays: Arrays) -> bool:
    return any(hasattr(a, "placements") for a in arrays)


def run(call: Call, whole: Callable[[Call], torch.Tensor]) -> torch.Tensor:
    """A loss of DTensors. `whole` runs a call of plain tensors that has every class."""
    from dloss.torch.sharded import dtensors

    return dtensors.loss(call, whole)


def row_results(call: Call) -> list[torch.Tensor]:
    """Those of a `rowwise` loss. Laid end to end in one value, they could not stay sharded."""
    from dloss.torch.sharded import rows

    return rows.results(bridge._as_loss(call), bridge.run)


def _take(call: Call) -> torch.Tensor | None:
    return run(call, bridge.run) if any_distributed(call.arrays) else None


bridge.HANDLERS.append(_take)


def dropout(call: Call, seeded: bool) -> torch.Tensor:
    from dloss.torch.sharded import dtensors

    return dtensors.dropout(call, seeded)
