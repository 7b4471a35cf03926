"""Arithmetic on single numbers, such as a traced option or the last step of a reduction.

Kernels do it, so that a recorded pass needs no Python.
"""

import math
from typing import Any

from dloss.cpu.arguments import C_TYPES, Pending, Raw, name_of
from dloss.cpu.cursors import Task
from dloss.cpu.host import Host
from dloss.cpu.kernel import Items, kernel
from dloss.cpu.math import where
from dloss.cpu.sums import new_row_total, report, value_of
from dloss.cpu.values import Value, constant, fold, for_range, traced
from dloss.cpu.views import View

_ONCE = Items(lambda shape: 0)
_COUNTED = -1.0
_NOWHERE = Raw(0, "float64", (0,), (1,))  # Among a kernel's arguments, it selects float64.


@kernel(_ONCE)
@traced
def _load(task: Task, wide: View, number: View) -> None:
    report(task, number[constant(0)])


@kernel(_ONCE)
@traced
def _subtract(task: Task, wide: View, a: Value, b: Value) -> None:
    report(task, a - b)


def read(host: Host, number: Any) -> Any:
    """`host.number` of an array with no axes, of any dtype."""
    return host.number(
        number if name_of(number.dtype) in C_TYPES else _load(host, _NOWHERE, number)
    )


def difference(host: Host, a: float, b: Any) -> Any:
    return host.number(_subtract(host, _NOWHERE, a, b)) if type(b) is Pending else a - b


@kernel(_ONCE)
@traced
def _finish(
    task: Task, totals: View, loss: View, saved: View, length: Value, divisor: Value, empty: Value
) -> None:
    def add(i: Value, sums: Any) -> Any:
        return tuple(each + totals[i, constant(k)] for k, each in enumerate(sums))

    total, count, faults = fold(task, (new_row_total(task),) * 3, add)
    counted = value_of(count)
    divisor = where(divisor == _COUNTED, counted, divisor)
    mean = value_of(total) / divisor
    if loss is not None:
        loss[constant(0)] = where(divisor == 0.0, empty, mean)
    with for_range(length) as k:
        saved[k] = where(divisor == 0.0, 0.0, where(k == 0, 1.0 / divisor, mean))
    report(task, where(counted != counted, 1.0, value_of(faults)))


def finish(
    host: Host,
    totals: Raw,
    loss: Any,
    saved: Any = None,
    divisor: int | None = None,
    empty: float = math.nan,
) -> Any:
    """Divide the sum of the tasks' first totals by `divisor`, or else by that of their second.

    `loss` gets the result, or `empty` if the divisor is 0. `saved` gets each term's share and, if
    it has two elements, the result in float64. The number returned is nonzero if an index may be
    bad: the second totals hold a NaN, or the third count a fault.
    """
    saved = _NOWHERE if saved is None else saved
    by = _COUNTED if divisor is None else float(divisor)
    return host.number(_finish(host, totals, loss, saved, math.prod(saved.shape), by, empty))
