"""Arithmetic on an option that a recorded pass learns only as it runs: so a kernel does it."""

from typing import Any

from dloss.cpu.arguments import C_TYPES, Pending, Raw, name_of
from dloss.cpu.cursors import Task
from dloss.cpu.grids import Items
from dloss.cpu.host import Host
from dloss.cpu.kernel import kernel
from dloss.cpu.sums import report
from dloss.cpu.values import Value
from dloss.cpu.views import View

_ONCE = Items(lambda shape: 0)
_WIDE = Raw(0, "float64", (0,), (1,))  # Among a kernel's arguments, it selects float64.


@kernel(_ONCE)
def _load(task: Task, wide: View, number: View) -> None:
    report(task, number[0])


@kernel(_ONCE)
def _combine(task: Task, wide: View, a: Value, b: Value) -> None:
    report(task, a - b, a / b)


def read(host: Host, number: Any) -> Any:
    """`host.number` of an array with no axes, of any dtype."""
    return host.number(number if name_of(number.dtype) in C_TYPES else _load(host, _WIDE, number))


def difference(host: Host, a: float, b: Any) -> Any:
    return host.number(_combine(host, _WIDE, a, b)) if type(b) is Pending else a - b


def quotient(host: Host, a: Any, b: Any) -> Any:
    if type(a) is Pending or type(b) is Pending:
        return host.number(_combine(host, _WIDE, a, b).swapaxes(0, 1), 1)
    return a / b
