"""Call the function under test: each time on fresh arrays, and from the same random state."""

import contextlib
import contextvars
import copy
import itertools
import random
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dloss.core.checks import FLOATS, NUMBERS, dtype_of
from dloss.core.primitives import Array
from dloss.testing.arguments import bare, bound_to, by_path, leaves, mapped, parameters_of
from dloss.testing.frameworks import Flat, Framework
from dloss.testing.frameworks.numpy import Outputs, split
from dloss.testing.report import Report, UsageError

Values = list[np.ndarray]
Layout = str | tuple[str, ...]  # of every array, or of each; "" is the given one
RESIZED = "resized"
# It is told the stage and the arrays before each pass, which may be the process's last. The stage
# RESIZED announces arrays that were cut down.
watcher: contextvars.ContextVar[Callable[[str, str], None]] = contextvars.ContextVar("watcher")


@dataclass
class Session:
    """What all calls in one check share."""

    framework: Framework
    report: Report
    seed: int
    rng: np.random.Generator
    rewind: Callable[[], None]  # sets every random generator to where each call starts
    tolerance: float = 0.0  # the relative error that the caller allows
    # Whether the function may get other shapes than it was given. It is asked only when needed.
    may_resize: Callable[[], bool] = lambda: True
    random: bool = False  # whether the function was seen to draw from those generators

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)


def _random_state(framework: Framework, arrays: Sequence[Array], fn: Any) -> Callable[[], None]:
    """A function that restores the global generators, and any among the function's arguments."""
    python, numpy, own = random.getstate(), np.random.get_state(), framework.random_state(arrays)
    others = [*arrays, *bound_to(fn)]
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


@contextlib.contextmanager
def seeded(
    framework: Framework, report: Report, seed: int, leaves: list[Any], fn: Any
) -> Iterator[Session]:
    """Seed the generators for a check, and hand them back afterwards as they were."""
    restore = _random_state(framework, leaves, fn)
    random.seed(seed)
    np.random.seed(seed)
    framework.seed(seed, leaves)
    # Not default_rng(seed), which may well have made the inputs.
    rng = np.random.default_rng([seed, 1])
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield Session(framework, report, seed, rng, _random_state(framework, leaves, fn))
    finally:
        restore()


@dataclass(eq=False)
class Slot:
    """One array among the arguments."""

    name: str
    dtype: str
    like: Array
    held: bool = False  # It is a module's parameter or buffer.


class Subject:
    """The function under test, as a map from its arrays to a list of floating outputs."""

    def __init__(
        self,
        session: Session,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str] = (),
    ) -> None:
        """With `names` for the arguments it stands for an operator, and has no parameters."""
        self.session, self.framework, self.fn = session, session.framework, fn
        self.slots: list[Slot] = []
        self.given: list[np.ndarray] = []
        own = names or [p.name for p in parameters_of(fn) if p.kind < p.VAR_POSITIONAL]
        self.positional = [own[i] if i < len(own) else f"arg{i}" for i in range(len(args))]
        named = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        self.arguments = {k: mapped(self._slot, tree, k) for k, tree in named.items()}
        owner = getattr(bare(fn), "__self__", bare(fn))
        self.module = owner if isinstance(owner, self.framework.module) else None
        if self.module is not None and not names:
            for name, array in *owner.named_parameters(), *owner.named_buffers():
                self._slot(f"self.{name}" if name in named else name, array, held=True)
        self.wrt = self.floats = [i for i, slot in enumerate(self.slots) if slot.dtype in FLOATS]
        self.flat: Flat = self._call
        self.first: tuple[Subject, int] | None = None  # if this is that subject's i-th gradient
        self.chosen = False  # whether the caller named `wrt`
        self.offered = self.floats  # the arrays that a NumPy pullback has a place for
        self.inside = "float64"  # the coarsest dtype that it has been seen to compute in
        self.tolerance = session.tolerance
        self.paths: list[str] = []  # to the floating outputs, in the function's result
        self.detached: set[str] | None = None  # the paths that were left out

    def _slot(self, name: str, leaf: Any, held: bool = False) -> Any:
        if not isinstance(leaf, self.framework.array):
            return leaf
        dtype = dtype_of(leaf)
        if "complex" in dtype:
            raise UsageError(f"{name} is complex; pass its real and imaginary parts")
        if dtype not in NUMBERS and not ("float" in dtype and self.framework.wants_gradient(leaf)):
            return leaf  # such as a random key
        try:
            if dtype not in NUMBERS:
                raise TypeError(f"its dtype is {dtype}")
            self.given.append(self.framework.read(leaf))
            self.framework.make(self.given[-1], dtype, leaf)
        except Exception as error:
            raise UsageError(f"{name} is no plain, dense array: {error}") from None
        self.slots.append(Slot(name, dtype, leaf, held))
        return self.slots[-1]

    def choose(self, which: Sequence[int | str] | None) -> None:
        """Set the arrays to differentiate, from the positions or names of arguments."""
        if which is None:
            wanted = [i for i in self.floats if self.framework.wants_gradient(self.slots[i].like)]
            passed = [i for i in self.floats if not self.slots[i].held]
            self.wrt = wanted if set(wanted) & set(passed) else passed + wanted
        else:
            self.wrt, self.chosen = sorted({i for w in which for i in self._floats_in(w)}), True
        if not any(self.given[i].size for i in self.wrt):
            raise UsageError("there is no floating array with any element to differentiate")

    def _floats_in(self, which: int | str) -> list[int]:
        known = self.arguments | {slot.name: slot for slot in self.slots if slot.held}
        is_position = isinstance(which, int) and -len(self.arguments) <= which < len(self.arguments)
        name = list(self.arguments)[int(which)] if is_position else which
        if name not in known:
            raise UsageError(f"wrt has {which!r}, but the arguments are {', '.join(known)}")
        inside = leaves(known[str(name)])
        if found := [i for i in self.floats if any(self.slots[i] is leaf for leaf in inside)]:
            return found
        raise UsageError(f"wrt has {which!r}, but {name} is no floating array")

    def filled(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, with `arrays` in their places."""
        each = iter(arrays)
        return mapped(lambda _, a: next(each) if isinstance(a, Slot) else a, self.arguments)

    def _with_module(self, arrays: Sequence[Array]) -> Callable[..., Any]:
        """Each call gets its own copy of a module, in which `arrays` stand for what it holds."""
        if (module := self.module) is None:
            return self.fn
        stand_ins = {id(s.like): a for s, a in zip(self.slots, arrays, strict=True) if s.held}
        attributes: list[Any] = []
        module.apply(lambda part: attributes.extend(vars(part).values()))
        made = [a for a in attributes if isinstance(a, self.framework.array) and not a.is_leaf]
        try:  # What an earlier forward has made, as under weight_norm, cannot be copied.
            return copy.deepcopy(self.fn, {id(a): a for a in made} | stand_ins)
        except Exception as error:
            raise UsageError(f"the module cannot be copied; wrap it in a lambda: {error}") from None

    def _call(self, *arrays: Array) -> list[Array]:
        named = self.filled(arrays)
        result = self._with_module(arrays)(*[named.pop(name) for name in self.positional], **named)
        result, pullback = split(result) if self.framework.name == "numpy" else (result, None)
        every = by_path(np.float64(result) if pullback and type(result) is float else result)
        every = {path: a for path, a in every.items() if hasattr(a, "dtype")}
        if any("complex" in dtype_of(a) for a in every.values()):
            raise UsageError("the function's output is complex; return real and imaginary parts")
        if not (floats := {path: a for path, a in every.items() if dtype_of(a) in FLOATS}):
            kind = type(result).__name__
            raise UsageError(f"the function returned no floating array, but {kind}")
        if self.detached is None:  # One that is, beside others that are not, is a metric.
            detached = {path for path, a in floats.items() if not self.framework.attached(a)}
            self.detached = detached if len(detached) < len(floats) else set()
            for path in sorted(self.detached):
                self.session.note(f"left out the output {path}, which is detached")
        self.paths[:] = [path for path in floats if path not in self.detached]
        outputs, several = Outputs(floats[path] for path in self.paths), self.paths != [""]
        if pullback is None:
            return list(outputs)
        outputs.pullback = lambda gs: self._placed(pullback(tuple(gs) if several else gs[0]))
        return outputs

    def _placed(self, returned: Any) -> dict[int, Any]:
        """A NumPy pullback's gradients: one for each argument, or for the floating ones in turn."""
        found, arguments = leaves(returned), leaves(self.arguments)
        if len(found) == len(arguments):
            found = [g for g, a in zip(found, arguments, strict=True) if isinstance(a, Slot)]
        if len(found) == len(self.slots):
            return dict(enumerate(found))
        named = self.chosen and len(found) == len(self.wrt)
        self.offered = self.wrt if named else self.floats[: len(found)]
        return dict(zip(self.offered, found, strict=False))

    def changed(self, **attributes: Any) -> "Subject":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def widened(self, dtype: str) -> "Subject":
        """The same function on floating arrays of `dtype`."""
        wide = [replace(s, dtype=dtype) if s.dtype in FLOATS else s for s in self.slots]
        return self.changed(slots=wide)

    def gradient(self, index: int, outputs: list[Array], upstreams: list[np.ndarray]) -> "Subject":
        """One input's gradient, as a function of the inputs and the upstream gradients."""
        own, count = len(self.slots), len(outputs)
        names = ["upstream"] if count == 1 else [f"upstream{k}" for k in range(count)]
        more = [Slot(n, dtype_of(out), out) for n, out in zip(names, outputs, strict=True)]
        return self.changed(
            flat=lambda *a: [self.framework.gradient(self.flat, [*a[:own]], [*a[own:]], index)],
            first=(self, index),
            slots=self.slots + more,
            given=self.given + upstreams,
            wrt=[*self.wrt, *range(own, own + count)],
        )

    def describe(self, index: int) -> str:
        name = self.slots[index].name
        if self.first:
            return f"second derivative, by {self.slots[self.first[1]].name} and then {name}"
        return f"gradient of {name}"

    def brief(self, values: Sequence[np.ndarray]) -> str:
        pairs = zip(self.slots, values, strict=True)
        return ", ".join(f"{s.name} {s.dtype}{list(x.shape)}" for s, x in pairs if not s.held)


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
    """One call of the function under test, and its backward passes."""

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

    def backward(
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
