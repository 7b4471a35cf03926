"""What a linear loss's forward pass leaves for backward, and how much of that may wait at once."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dloss.core.primitives import Array, device
from dloss.heads.chunks import Head

_waiting: weakref.WeakSet["Notes"] = weakref.WeakSet()
_lock = threading.Lock()


@dataclass(eq=False)
class Notes:
    size: int = 0  # of a chunk. A later sweep must cut alike, to find the same logits.
    span: int = 0  # the classes of a tile, if not all
    known: list[Any] = field(default_factory=list)  # what was measured of each block of tokens
    logits: list[Array] = field(default_factory=list)  # each head's, if they are kept
    sums: dict[int, Array] = field(default_factory=dict)  # the gradients made ahead
    claim: tuple[Hashable, int] = (None, 0)  # the weights that those two wait for, and their bytes

    def may_hold(self, trained: Sequence[Head], size: int) -> bool:
        """Claim `size` bytes, unless these weights' waiting calls would then hold more than one
        sum of their gradients. A pipeline runs many forward passes before the first backward."""
        # A weight that is cast or gathered for each call is known only by its shape.
        owner = [
            id(h.weight) if getattr(h.weight, "is_leaf", True) else h.weight.shape for h in trained
        ]
        key = device(trained[0].weight), *owner
        with _lock:
            held = sum(other.claim[1] for other in _waiting if other.claim[0] == key)
            if held + size > sum(head.sum_bytes for head in trained):
                return False
            self.claim = key, size
            _waiting.add(self)
        return True

    def take(self) -> tuple[list[Array], dict[int, Array]]:
        taken = self.logits, self.sums
        self.logits, self.sums, self.claim = [], {}, (None, 0)
        return taken
