"""NumPy, which has no backward pass of its own to compare with."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

import dloss
from dloss.cpu.host import Host
from dloss.doctor.fronts.base import Front, Step, first
from dloss.doctor.table import Arguments


class Examined(Front):
    name = "numpy"

    def hardware(self) -> str:
        return f"threads: {Host().threads()}"

    def fitted(self, function: Callable[..., Any], operator: str) -> Callable[..., Any]:
        return function

    def step(self, function: Callable[..., Any], arguments: Arguments, wrt: list[str]) -> Step:
        argnums = [list(inspect.signature(function).parameters).index(name) for name in wrt]
        upstream = np.ones_like(first(function(**arguments)))
        return lambda: dloss.vjp(function, argnums=argnums, **arguments)[1](upstream)
