"""A forward and backward pass through PyTorch's autograd, as a step to time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from benchmarks.timing import Step


def torch_step(function: Callable[..., Tensor], *args: Any, upstream: Tensor | None = None) -> Step:
    leaves = [a for a in args if isinstance(a, Tensor) and a.requires_grad]

    def step() -> Sequence[Tensor]:
        value = function(*args)
        value.backward(upstream)
        results = [value, *(leaf.grad for leaf in leaves)]
        for leaf in leaves:
            leaf.grad = None
        return results

    return step
