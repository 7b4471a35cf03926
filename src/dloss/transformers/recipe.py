"""The elementwise steps between a head and its loss, as they were seen to happen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from dloss.torch import private
from dloss.transformers.head import Head

aten = torch.ops.aten
Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Recipe:
    """Logits that equal `scale · z`, or `cap · tanh(scale · z)`, for the head's output z.

    Tensors that are views of one another share a recipe, and so its value.
    """

    head: Head
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    value: torch.Tensor | None = None

    def then(self, op: Any, *args: Any, **kwargs: Any) -> "Recipe | None":
        """The recipe of `op(logits, *args, **kwargs)`, if the fused loss can express it."""
        changes = self._changes(op, args, kwargs)
        if changes is None:
            return None
        return replace(self, steps=(*self.steps, lambda z: op(z, *args, **kwargs)), **changes)

    def _changes(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is private.cast_op:
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device")
            cast = dtype != self.dtype and dtype.is_floating_point and dtype.itemsize > 1
            formatted = kwargs.get("memory_format") not in (None, torch.preserve_format)
            stays = device in (None, self.head.device) and not formatted
            return {"dtype": dtype} if cast and stays else None
        if op is aten.tanh.default:
            return {"cap": 1.0} if self.cap is None else None
        if op in (aten.mul.Tensor, aten.div.Tensor):
            (number,) = args
            if isinstance(number, int | float) and 0 < number < math.inf:
                factor = number if op is aten.mul.Tensor else 1 / number
                name = "scale" if self.cap is None else "cap"
                return {name: getattr(self, name) * factor}
        return None

    def compute(self) -> torch.Tensor:
        """The logits, by the very operations that the model asked for."""
        if self.value is None:
            value = self.head.logits()
            for step in self.steps:
                value = step(value)
            self.value = value
        return self.value

    def cross_entropy(self, target: torch.Tensor, **options: Any) -> torch.Tensor:
        scale = self.scale if self.cap is None else self.scale * self.cap
        return self.head.cross_entropy(target, logit_scale=scale, softcap=self.cap, **options)
