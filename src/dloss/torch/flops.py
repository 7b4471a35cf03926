"""What `FlopCounterMode` counts for a linear loss: its matmuls, as if no token were ignored."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dloss.core.operator import Operator
from dloss.torch.imports import once_imported


def _sweep(op: Operator, shapes: Sequence[Any], logits: bool, gradients: int) -> int:
    """For each head's logits, and the gradients of its features and weight whose bits are set."""
    heads = range(0, len(op.arrays) - 2, 3)
    matmuls = {i: logits + (gradients >> i & 3).bit_count() for i in heads}
    return sum(2 * n * math.prod(shapes[i]) * shapes[i + 1][0] for i, n in matmuls.items())


def register(op: Operator) -> None:
    if not (op.driver and op.arrays[1].endswith("weight")):  # It has no head.
        return
    place = len(op.arrays) + op.options._fields.index("ahead")  # type: ignore[attr-defined]

    def forward(*args: Any, **_: Any) -> int:
        return _sweep(op, args, True, args[place])

    def backward(g: Any, saved: Any, wanted: Sequence[bool], *args: Any, **_: Any) -> int:
        due = sum(want << i for i, want in enumerate(wanted))
        return _sweep(op, args, not saved, due) if due & ~args[place] else 0

    def enter() -> None:
        from torch.utils.flop_counter import register_flop_formula

        register_flop_formula(getattr(torch.ops.dloss, op.name))(forward)
        register_flop_formula(getattr(torch.ops.dloss, f"{op.name}_backward"))(backward)

    once_imported("torch.utils.flop_counter", enter)
