"""The function under test, seen as a map from host arrays to one vector, with its pullback."""

import contextlib
import copy
import inspect
import itertools
import random
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dloss.ops.checks import FLOATS, NUMBERS, dtype_of
from dloss.ops.primitives import Array
from dloss.testing import trees
from dloss.testing.frameworks.base import Framework
from dloss.testing.frameworks.numpy import Outputs, split
from dloss.testing.report import Report, UsageError

Values = list[np.ndarray]


class Raised(Exception):
    """The function under test raised, or broke the rules of a backward pass."""

    case: str  # These two are set where the inputs were made up.
    values: Values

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


@dataclass(eq=False)
class Slot:
    """One array among the arguments."""

    name: str
    dtype: str
    like: Array


@dataclass
class Session:
    """What all calls in one check share."""

    framework: Framework
    report: Report
    seed: int
    rng: np.random.Generator
    rewind: Callable[[], None]  # sets every random generator to where each call starts
    random: bool = False  # whether the function was seen to draw from them


def random_state(framework: Framework, arrays: Sequence[Array], fn: Any) -> Callable[[], None]:
    """A function that restores the global generators, and any among the function's arguments."""
    python, numpy, own = random.getstate(), np.random.get_state(), framework.random_state(arrays)
    others = [*arrays, *trees.leaves([getattr(fn, "args", ()), getattr(fn, "keywords", {})])]
    bits = [(g.bit_generator, g.bit_generator.state) for g in others if hasattr(g, "bit_generator")]
    states = [(g, g.get_state()) for g in others if hasattr(g, "set_state")]

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        own()
        for generator, state in bits:
            generator.state = state
        for generator, state in states:
            generator.set_state(state)

    return restore


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """A module's and an autograd function's are those of `forward`. A built-in has none."""
    owner = getattr(fn, "__self__", fn) if getattr(fn, "__name__", "") == "apply" else fn
    try:
        found = list(inspect.signature(getattr(owner, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        return []
    return found[1:] if found and found[0].name == "ctx" else found


class Subject:
    def __init__(
        self,
        session: Session,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str] = (),
    ) -> None:
        self.session, self.framework, self.fn = session, session.framework, fn
        self.slots: list[Slot] = []
        names = names or [p.name for p in parameters_of(fn) if p.kind < p.VAR_POSITIONAL]
        self.positional = [names[i] if i < len(names) else f"arg{i}" for i in range(len(args))]
        named = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        self.arguments = {k: trees.mapped(self._slot, tree, k) for k, tree in named.items()}
        self.given = [self.framework.read(slot.like) for slot in self.slots]
        self.wrt = self.floats = [i for i, slot in enumerate(self.slots) if slot.dtype in FLOATS]
        self.first: tuple[Subject, int] | None = None  # if this is that subject's i-th gradient
        self.chosen = False  # whether the caller named `wrt`
        self.offered = self.floats  # the arrays that a NumPy pullback has a place for
        self.inside = "float64"  # the coarsest dtype that it has been seen to compute in
        self.several = False  # whether the function returns more than a bare array

    def _slot(self, name: str, leaf: Any) -> Any:
        if not isinstance(leaf, self.framework.array):
            return leaf
        if "complex" in dtype_of(leaf):
            raise UsageError(f"{name} is complex; pass its real and imaginary parts")
        if dtype_of(leaf) not in NUMBERS:  # such as a random key
            return leaf
        self.slots.append(Slot(name, dtype_of(leaf), leaf))
        return self.slots[-1]

    def choose(self, which: Sequence[int | str] | None) -> None:
        """Set the arrays to differentiate, from the positions or names of arguments."""
        if which is None:
            wanted = [i for i in self.floats if self.framework.wants_gradient(self.slots[i].like)]
            self.wrt = wanted or self.floats
        else:
            self.wrt, self.chosen = sorted({i for w in which for i in self._floats_in(w)}), True
        if not any(self.given[i].size for i in self.wrt):
            raise UsageError("there is no floating array with any element to differentiate")

    def _floats_in(self, which: int | str) -> list[int]:
        names = list(self.arguments)
        name = names[which] if isinstance(which, int) and abs(which + 0.5) < len(names) else which
        if name not in names:
            raise UsageError(f"wrt has {which!r}, but the arguments are {', '.join(names)}")
        inside = trees.leaves(self.arguments[str(name)])
        if found := [i for i in self.floats if any(self.slots[i] is leaf for leaf in inside)]:
            return found
        raise UsageError(f"wrt has {which!r}, but {name} is no floating array")

    def filled(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, with `arrays` in their places."""
        each = iter(arrays)
        return trees.mapped(lambda _, a: next(each) if isinstance(a, Slot) else a, self.arguments)

    def flat(self, *arrays: Array) -> list[Array]:
        if self.first:
            inner, index = self.first
            count = len(inner.slots)
            return [
                self.framework.gradient(inner.flat, [*arrays[:count]], [*arrays[count:]], index)
            ]
        named = self.filled(arrays)
        args = [named.pop(name) for name in self.positional]
        result = self.fn(*args, **named)
        result, pullback = split(result) if self.framework.name == "numpy" else (result, None)
        if pullback and type(result) is float:
            result = np.float64(result)
        every = [a for a in trees.leaves(result) if hasattr(a, "dtype")]
        if any("complex" in dtype_of(a) for a in every):
            raise UsageError("the function's output is complex; return real and imaginary parts")
        outputs = Outputs(a for a in every if dtype_of(a) in FLOATS)
        if not outputs:
            raise UsageError(
                f"the function returned no floating array, but {type(result).__name__}"
            )
        self.several = several = result is not outputs[0]
        if pullback is None:
            return list(outputs)
        outputs.pullback = lambda gs: self._placed(pullback(tuple(gs) if several else gs[0]))
        return outputs

    def _placed(self, returned: Any) -> dict[int, Any]:
        """A NumPy pullback's gradients: one for each argument, or for the floating ones in turn."""
        gradients = trees.leaves(returned)
        arguments = trees.leaves(self.arguments)
        if len(gradients) == len(arguments):
            gradients = [
                g for g, a in zip(gradients, arguments, strict=True) if isinstance(a, Slot)
            ]
        if len(gradients) == len(self.slots):
            return dict(enumerate(gradients))
        named = self.chosen and len(gradients) == len(self.wrt)
        self.offered = self.wrt if named else self.floats[: len(gradients)]
        return dict(zip(self.offered, gradients, strict=False))

    def gradient(self, index: int, run: "Run", upstream: np.ndarray) -> "Subject":
        """One input's gradient, as a function of the inputs and the upstream gradients."""
        outer, count = copy.copy(self), len(run.outputs)
        names = ["upstream"] if count == 1 else [f"upstream{k}" for k in range(count)]
        more = [Slot(n, dtype_of(out), out) for n, out in zip(names, run.outputs, strict=True)]
        outer.first, outer.slots, outer.several = (self, index), self.slots + more, False
        outer.given = self.given + run.split(upstream)
        outer.wrt = self.wrt + list(range(len(self.slots), len(outer.slots)))
        return outer

    def describe(self, index: int) -> str:
        name = self.slots[index].name
        if self.first:
            return f"second derivative, by {self.slots[self.first[1]].name} and then {name}"
        return f"gradient of {name}"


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
        framework, pairs = (
            self.subject.framework,
            zip(self.split(upstream), self.outputs, strict=True),
        )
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
