"""A head's least time: its matmuls at the cores' peak, or one pass over its bytes."""

from functools import partial
from typing import Any

import torch

from benchmarks.timing import Step
from dloss.cpu.arguments import positions_in
from dloss.cpu.cursors import Cursor, Task
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import fma
from dloss.cpu.matmul import COLUMNS, ROWS
from dloss.cpu.sums import fold_lanes, report
from dloss.cpu.values import F32, Value, constant, fold, iota, traced
from dloss.torch.host import HOST

_ITEMS = 64


@kernel(Items(lambda shape: 2**30))
@traced
def _multiply_adds(task: Task, items: Any, rounds: Value, factor: Value) -> None:
    """As many independent sums as the matmul's tile has, with nothing to load."""
    start = tuple(iota(COLUMNS).to(F32) + i * COLUMNS for i in range(ROWS))
    steps = Cursor((constant(0),), rounds * (task.last - task.first), 1)
    sums = fold(steps, start, lambda _, sums: tuple(fma(factor, factor, a) for a in sums))
    report(task, fold_lanes(sum(sums[1:], sums[0]), Value.__add__))


def matmuls(multiplications: int) -> Step:
    """A loop of that many float32 multiply-adds in registers, on PyTorch's threads."""
    rounds = multiplications // (_ITEMS * ROWS * COLUMNS)
    return partial(_multiply_adds, HOST, positions_in((_ITEMS,)), rounds, 1e-3)


def one_pass(weight: torch.Tensor, trained: bool) -> Step:
    """Read the weight, and if it is `trained` write as much again."""
    weight = weight.detach()
    return partial(torch.empty_like(weight).copy_, weight) if trained else weight.sum
