"""Decide when a reduced loss's forward pass also writes its gradients, so its inputs are read once.

That takes the upstream gradient, which in a training loop is the same at each step. So it is
guessed, once two backward passes in a row have had the same. A wrong guess is thrown away. The bits
are the same either way, unless an input is changed between the passes where autograd cannot see.
"""

import time
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dloss.core.operator import Call

_FEWEST = 2**16  # elements, below which it saves nothing
_PAUSE = 1e-3  # seconds between the passes that are always allowed


@dataclass(eq=False)
class Forward:
    """A pass that waits for its backward pass, with any gradients and what it made them from."""

    upstream: float | None
    addresses: list[int]
    begun: float
    due: float = 0.0
    gradients: list[Any] | None = None


_waiting: weakref.WeakSet[Forward] = weakref.WeakSet()


def is_possible(call: Call) -> bool:
    """A gradient in its array's layout leaves the kernel's grid, and so its sums, as they were."""
    op, arrays, options = call
    wanted = [a is not None and a.requires_grad for a in arrays]
    size = max(a.numel() for a in arrays if a is not None)
    return (
        size >= _FEWEST
        and hasattr(op.cpu, "both")
        and options.reduction != "none"
        and all(
            a.numel() == size and _is_dense(a) for a in arrays if a is not None and a.requires_grad
        )
        and op.cpu.has_both(arrays, wanted, options)
    )


def _is_dense(a: Tensor) -> bool:
    return a.permute(sorted(range(a.ndim), key=a.stride, reverse=True)).is_contiguous()


class Guess:
    """The upstream gradient of one signature's next call."""

    def __init__(self) -> None:
        self.last: float | None = None
        self.next: float | None = None

    def begin(self, addresses: list[int]) -> Forward:
        """Each backward pass allows one guess, so a loop without any makes none. Only one call's
        gradients wait at a time."""
        upstream = None
        if not _waiting:
            upstream, self.next = self.next, None
        return Forward(upstream, addresses[:], time.perf_counter())

    def end(self, forward: Forward, gradients: list[Any] | None) -> Forward:
        """Gradients that wait through other work would raise its peak. A pause no longer than the
        pass itself is too short to fill more memory than PyTorch's own temporaries do."""
        forward.due = 2 * time.perf_counter() - forward.begun + _PAUSE
        forward.gradients = gradients
        if gradients:
            _waiting.add(forward)
        return forward

    def settle(self, forward: Forward | None, g: float, addresses: list[int]) -> list[Any] | None:
        """The gradients that `forward` made, if they are this backward pass's."""
        prompt = forward and time.perf_counter() <= forward.due
        self.next, self.last = g if prompt and g and g == self.last else None, g  # 0 has two signs.
        right = forward and (forward.upstream, forward.addresses) == (g, addresses)
        return forward.gradients if forward and right else None
