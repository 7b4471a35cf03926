"""One call of the function under test, and its backward passes."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator

import numpy as np

from dloss.core.checks import dtype_of
from dloss.testing.calls.subject import Subject
from dloss.testing.report import UsageError

Values = list[np.ndarray]


class Raised(Exception):
    """The function under test raised, or broke the rules of a backward pass."""

    def __init__(self, stage: str, error: BaseException | str) -> None:
        kind = "" if isinstance(error, str) else f"{type(error).__name__}: "
        super().__init__(f"{kind}{textwrap.shorten(str(error), 400)}")
        self.stage, self.error = stage, error


@contextlib.contextmanager
def _guard(stage: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise Raised(stage, error) from error


class Run:
    """One forward call, on fresh arrays and from the same random state as every other."""

    def __init__(
        self, subject: Subject, values: Values, layout: str = "", wrt: list[int] | None = None
    ) -> None:
        self.subject, self.values, self.wrt = subject, values, subject.wrt if wrt is None else wrt
        framework, pairs = subject.framework, zip(values, subject.slots, strict=True)
        self.arrays = [framework.make(v, slot.dtype, slot.like, layout) for v, slot in pairs]
        subject.session.rewind()
        subject.session.report.calls += 1
        with _guard("forward"):
            self.outputs, self._pullback = framework.vjp(subject.flat, self.arrays, self.wrt)
            pieces = [framework.read(out) for out in self.outputs]
        self.shapes = [piece.shape for piece in pieces]
        self.out = pieces[0].ravel() if len(pieces) == 1 else np.concatenate(pieces, axis=None)

    def split(self, vector: np.ndarray) -> Values:
        ends = [0, *itertools.accumulate(int(np.prod(shape)) for shape in self.shapes)]
        return [vector[ends[k] : ends[k + 1]].reshape(s) for k, s in enumerate(self.shapes)]

    def pull(
        self, upstream: np.ndarray, only: int | None = None, keep: bool = False, layout: str = ""
    ) -> dict[int, np.ndarray]:
        """The gradients by slot, flat, with zeros for one that is missing."""
        framework = self.subject.framework
        pairs = zip(self.split(upstream), self.outputs, strict=True)
        self.upstreams = [framework.make(g, dtype_of(out), out, layout) for g, out in pairs]
        with _guard("backward"):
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
