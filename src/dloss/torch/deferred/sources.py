"""The real tensors that deferred ones own, and the report of what became of them."""

import contextlib
import copy
import functools
import os
import site
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from dloss.core import usage
from dloss.torch import routes
from dloss.torch.host import on_huge_pages

_DLOSS = os.path.dirname(os.path.dirname(routes.__file__))
_LIBRARIES = _DLOSS, os.path.dirname(torch.__file__), contextlib.__file__
_INSTALLED = *_LIBRARIES, *site.getsitepackages(), os.path.dirname(os.__file__), "<frozen"


class NotFusedWarning(UserWarning):
    """Logits were computed whole after all. The results are those of the ordinary code.

    Examples:
        >>> import dloss.torch as L
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=L.NotFusedWarning):
        ...     L.deferred_linear(torch.ones(200, 4), torch.ones(9, 4)).cumsum(0)
        Traceback (most recent call last):
        dloss.torch.deferred.sources.NotFusedWarning: ...
    """


def warn(message: str) -> None:
    """At the first line of the caller's own code."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    inside = next((i for i, name in enumerate(frames) if not name.startswith(_LIBRARIES)), 0)
    warnings.warn(message, NotFusedWarning, stacklevel=inside + 2)


def note_fallback(counter: usage.HeadCounter, reason: str) -> None:
    """With the innermost line of the user's own code, or else of a package that they run."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    ranked = min(lines, key=lambda at: (at[0].startswith(_LIBRARIES), at[0].startswith(_INSTALLED)))
    counter.fallbacks[reason, "{}:{}".format(*ranked)] += 1


class Report:
    """What has become of a head's logits in one call, and what their maker knows of their use."""

    def __init__(self, name: str) -> None:
        self.counter, self.fused, self.saved = usage.head(name), 0, 0  # its shares of the counts
        self.counter.calls += 1
        self.alone = False  # A cross entropy now is likely to be their only loss.
        self.reduced = self.bypassed = False  # without being made; and by a backward pass
        self.watched = False  # Somebody has asked autograd for their gradient.
        self.hooks: dict[int, Any] = {}  # the table of hooks of each `grad_fn` that was handed out
        self.reasons: list[str] = []  # why they were needed whole

    def is_watched(self) -> bool:
        return self.watched or any(self.hooks.values())

    def count(self, fused: int, saved: int) -> None:
        self.counter.fused += fused - self.fused
        self.counter.saved += saved - self.saved
        self.fused, self.saved = fused, saved

    def blame(self, reason: str) -> None:
        if reason not in self.reasons:
            self.count(0, 0)
            note_fallback(self.counter, reason)
            self.reasons.append(reason)
            self.say(reason)

    def say(self, reason: str) -> None:
        warn(f"dloss computes all the logits of a deferred tensor, because {reason}")


@contextlib.contextmanager
def outside_inference(tracking: bool | None = None) -> Iterator[None]:
    """For tensors that may be saved or written in any mode later. By default the grad mode stays.
    It also turns autograd on again inside `__torch_dispatch__`."""
    tracking = torch.is_grad_enabled() if tracking is None else tracking
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        yield


def own(a: Tensor) -> Tensor:
    """A copy that nobody else can reach, with the history that `a` has now."""
    routes.check_memory("an operand of deferred logits", a)
    tracks = a.requires_grad and torch.is_grad_enabled()
    with outside_inference():
        distinct = a[tuple(slice(None if step or tracks else 1) for step in a.stride())]
        return on_huge_pages(torch.empty_like(distinct)).copy_(distinct).expand(a.shape)


def outweighs(held: int, size: float) -> bool:
    """Whether holding these bytes costs more than holding the elements that they stand for."""
    return held > size


class Source:
    """Tensors that never change, since nothing outside this package can reach them."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors, self.key = tensors, object()
        self.ticket: Tensor | None = None
        self.requires_grad = any(a is not None and a.requires_grad for a in tensors)

    @functools.cached_property
    def _detached(self) -> Self:
        twin = copy.copy(self)
        twin.tensors = tuple(a if a is None else a.detach() for a in self.tensors)
        twin.ticket, twin.requires_grad = None, False
        return twin

    def detach(self) -> Self:
        return self._detached if self.requires_grad else self


def bytes_of(sources: Iterable[Source]) -> int:
    storages = (a.untyped_storage() for each in sources for a in each.tensors if a is not None)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Head(Source):
    """A product's features, weight and bias; or the product itself, as [tokens, classes]."""

    def __init__(self, report: Report, *tensors: Any) -> None:
        super().__init__(*tensors)
        self.report, self.is_product = report, len(tensors) == 1
        self.classes = tensors[0].shape[1] if self.is_product else len(tensors[1])
