"""Paddle, in dynamic mode."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

from dloss.doctor.fronts.base import Front, Step
from dloss.doctor.table import Arguments
from dloss.paddle.bridge import _PADDLE


class Examined(Front):
    name, nn = "paddle", paddle.nn.functional

    def best_device(self) -> str:
        return paddle.get_device()

    def hardware(self) -> str:
        return f"threads: {_PADDLE.threads()}" if self.on_cpu else str(self.example.place)

    def fitted(self, function: Callable[..., Any], operator: str) -> Callable[..., Any]:
        if operator == "cross_entropy":
            function = functools.partial(function, soft_label=False)
        return super().fitted(function, operator)

    def step(self, function: Callable[..., Any], arguments: Arguments, wrt: list[str]) -> Step:
        leaves = [arguments[name] for name in wrt]
        for leaf in leaves:
            leaf.stop_gradient = False
        upstream = paddle.ones_like(function(**arguments))

        def step() -> None:
            paddle.grad(function(**arguments), leaves, upstream)
            if not self.on_cpu:
                paddle.device.synchronize()

        return step
