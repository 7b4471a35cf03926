"""What `FlopCounterMode` counts for a linear loss: its matmuls, as if no token were ignored."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dloss.core.operator import Call, Operator
from dloss.torch import schemas
from dloss.torch.imports import once_imported


def _sweep(call: Call, logits: bool, gradients: int) -> int:
    """For each head's logits, and the gradients of its features and weight whose bits are set."""
    shapes, heads = call.arrays, (0, 3) if hasattr(call.options, "teacher_matmul") else (0,)
    matmuls = {i: logits + (gradients >> i & 3).bit_count() for i in heads}
    return sum(2 * n * math.prod(shapes[i]) * shapes[i + 1][0] for i, n in matmuls.items())


def register(op: Operator) -> None:
    if not (op.driver and op.arrays[1].endswith("weight")):  # It has no head.
        return

    def forward(*args: Any, **_: Any) -> int:
        call = schemas.unpack(op, args, 3 if list in map(type, args) else 1)[0]
        known = op.arrays[-1] == "known" and call.arrays[-1] is not None
        return _sweep(call, not known, call.options.ahead)

    def backward(g: Any, saved: Any, wanted: Sequence[bool], *args: Any, **_: Any) -> int:
        due = sum(want << i for i, want in enumerate(wanted))
        call = schemas.unpack(op, args, 4)[0]
        return _sweep(call, not saved, due) if due & ~call.options.ahead else 0

    def enter() -> None:
        from torch.utils.flop_counter import register_flop_formula

        register_flop_formula(getattr(torch.ops.dloss, op.name))(forward)
        register_flop_formula(getattr(torch.ops.dloss, f"{op.name}_backward"))(backward)

    once_imported("torch.utils.flop_counter", enter)
