"""One call of the function under test, and its backward passes."""

import contextlib
import contextvars
import itertools
import textwrap
from collections.abc import Callable, Iterator

import numpy as np

from dloss.core.checks import dtype_of
from dloss.testing.calls.subject import Subject
from dloss.testing.report import UsageError

Values = list[np.ndarray]
Layout = str | tuple[str, ...]  # of every array, or of each; "" is the given one
RESIZED = "resized"
# It is told the stage and the arrays before each pass, which may be the process's last. The stage
# RESIZED announces arrays that were cut down.
watcher: contextvars.ContextVar[Callable[[str, str], None]] = contextvars.ContextVar("watcher")


class Raised(Exception):
    """The function under test raised, or broke the rules of a backward pass."""

    def __init__(self, stage: str, error: BaseException | str) -> None:
        kind = "" if isinstance(error, str) else f"{type(error).__name__}: "
        super().__init__(f"{kind}{textwrap.shorten(str(error), 400)}")
        self.stage, self.error = stage, error


@contextlib.contextmanager
def guarded(subject: Subject, values: Values, stage: str) -> Iterator[None]:
    if watch := watcher.get(None):
        watch(stage, subject.brief(values))
    try:
        with subject.framework.allow(*[slot.dtype for slot in subject.slots]):
            yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise Raised(stage, error) from error


def arrays_of(subject: Subject, values: Values, layout: Layout = "") -> list:
    """Fresh arrays for a call, which starts from the same random state as every other."""
    subject.session.rewind()
    subject.session.report.calls += 1
    make = subject.framework.make
    layouts = [layout] * len(values) if isinstance(layout, str) else layout
    each = zip(values, subject.slots, layouts, strict=True)
    return [make(x, slot.dtype, slot.like, "" if slot.held else how) for x, slot, how in each]


class Run:
    def __init__(
        self, subject: Subject, values: Values, layout: Layout = "", wrt: list[int] | None = None
    ) -> None:
        self.subject, self.values, self.wrt = subject, values, subject.wrt if wrt is None else wrt
        with guarded(subject, values, "forward"):
            self.arrays = arrays_of(subject, values, layout)
            self.outputs, self._pullback = subject.framework.vjp(
                subject.flat, self.arrays, self.wrt
            )
            pieces = [subject.framework.read(out) for out in self.outputs]
        self.shapes = [piece.shape for piece in pieces]
        self.out = pieces[0].ravel() if len(pieces) == 1 else np.concatenate(pieces, axis=None)

    def split(self, vector: np.ndarray) -> Values:
        ends = [0, *itertools.accumulate(int(np.prod(shape)) for shape in self.shapes)]
        return [vector[ends[k] : ends[k + 1]].reshape(s) for k, s in enumerate(self.shapes)]

    def pull(
        self, upstream: np.ndarray, only: int | None = None, keep: bool = False, layout: str = ""
    ) -> dict[int, np.ndarray]:
        """The gradients by slot, flat, with zeros for one that is missing.

        In the layout "unused", an output whose upstream gradient is 0 gets none.
        """
        framework, pieces = self.subject.framework, self.split(upstream)
        with guarded(self.subject, self.values, "backward"):
            self.upstreams = [
                None if layout == "unused" and not g.any()
                else framework.make(g, dtype_of(out), framework.dense(out), layout)
                for g, out in zip(pieces, self.outputs, strict=True)
            ]  # fmt: skip
            found = dict(zip(self.wrt, self._pullback(self.upstreams, keep), strict=True))
            gradients = {
                i: np.zeros(self.values[i].shape) if found[i] is None else framework.read(found[i])
                for i in (self.wrt if only is None else [only])
            }
        for i, gradient in gradients.items():
            if gradient.shape != (shape := self.values[i].shape):
                name = self.subject.slots[i].name
                raise Raised("backward", f"{name} has shape {shape}, its gradient {gradient.shape}")
        return {i: gradient.ravel().astype(float, copy=False) for i, gradient in gradients.items()}
